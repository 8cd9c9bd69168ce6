"""Support for trackers' own tools: ClearML's `Task`, agent and optimizer, and W&B sweeps."""
