"""Bounds on what a run records, all set well above real use. `docs/reliability.md` lists them."""

NAME_LENGTH = 1000
SERIES = 20_000
IMAGE_PIXELS = 64_000_000
MEDIA_BYTES = 20 << 30  # On disk, for one run.
MEDIA_SHARE = 0.1  # Of the disk's free room, which checkpoints need more.
QUEUED_BYTES = 1 << 30  # Of images that wait to be encoded.
LOG_BYTES = 4 << 20  # Of log text that waits to be recorded.
DIFF_BYTES = 500_000
REASON_LENGTH = 8000
