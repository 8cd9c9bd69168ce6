"""`Job`, which opens runs, places results and decides statuses, and the way from a storage to records."""
