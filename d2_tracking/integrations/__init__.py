"""What a tracker's own tools ask of a job: `init_clearml`, an agent's edits, and W&B sweeps."""
