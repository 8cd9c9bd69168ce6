"""Saying why a training has failed, and why it is slow."""
