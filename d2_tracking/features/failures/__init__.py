"""Saying why a training has failed."""
