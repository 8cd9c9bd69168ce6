"""The channel between ranks, the monitor thread, signals, and shutting a rank down."""
