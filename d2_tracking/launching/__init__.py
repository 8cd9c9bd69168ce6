"""Starting and joining ranks."""
