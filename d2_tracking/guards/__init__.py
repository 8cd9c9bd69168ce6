"""Explaining hangs, and turning signals into checkpoints."""
