"""Bounds on what a run records, all set well above real use. `docs/limits.md` lists them."""

NAME_LENGTH = 1000
SERIES = 20_000
IMAGE_PIXELS = 64_000_000
MEDIA_BYTES = 20 << 30  # On disk, for one run.
MEDIA_SHARE = 0.1  # Of the disk's free room, which checkpoints need more.
QUEUED_BYTES = 1 << 30  # Of images that wait to be encoded.
LOG_BYTES = 4 << 20  # Of log text that waits to be recorded.
DIFF_BYTES = 500_000
REASON_LENGTH = 8000  # Of the text that says why a run failed or stopped.

# Bounds on what a script adds with the `put_*` functions.
TABLE_ROWS = 10_000  # W&B shows no more.
TABLE_CELLS = 200_000
TABLE_BYTES = 2 << 20  # As JSON. Escaped for ClearML's plots, it must still fit into one request.
TEXT_LENGTH = 1_000_000
FILE_BYTES = 1 << 30
FILES_BYTES = 20 << 30  # On disk, for one run.
EARLY_ADDITIONS = 1000  # The `put_*` calls that may wait for their run to begin.
