"""`init_clearml`, and the edits that an agent's task brings."""
