"""What a detection engineer needs from an evaluation."""
