"""Moving a journal to its trackers, outside the training process."""
