"""`track`, the `put_*` functions, and running an unchanged script."""
