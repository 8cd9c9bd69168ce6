"""Starting ranks, and tracking scripts that were not written for it."""
