"""Explains why a training is slow: it waits for data, or for one slow rank."""
