"""Explains why a training failed: a NaN, a lack of memory, or an error in the loader or the model."""
