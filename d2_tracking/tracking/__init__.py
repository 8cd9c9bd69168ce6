"""The `track` block, and running an unchanged script inside one."""
