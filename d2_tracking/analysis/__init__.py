"""Showing, comparing and importing runs. Nothing here needs torch."""
