"""The evaluation report and the validation loss."""
