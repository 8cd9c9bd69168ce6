"""Features that run beside a training or an evaluation: diagnosis, guards, early stopping and reports."""
