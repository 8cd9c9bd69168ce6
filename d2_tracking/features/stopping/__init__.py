"""Stopping early, and keeping the best model."""
