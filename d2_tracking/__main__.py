"""Lets `python -m d2_tracking` stand for the `d2-tracking` command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
