"""Showing and comparing runs. Nothing here needs torch."""
