"""Delivering a run's journal to its trackers, outside the training process.

For each tracker, a `Supervisor` in the training process, or `sync`, starts an uploader process. There an
`Uploader` takes the `Lease`, runs a `Worker` thread for each `UploadQueue`, and decides when to exit. The
workers call `Delivery`, which calls the tracker's backend and saves what was confirmed as `Progress`.
"""
