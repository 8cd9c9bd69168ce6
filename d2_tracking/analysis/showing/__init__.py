"""`d2-tracking show`: one run on one screen."""
