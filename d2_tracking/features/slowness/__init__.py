"""Saying why a training is slow."""
