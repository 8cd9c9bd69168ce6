"""The exchange between ranks, the monitor thread, signals, and shutting a rank down."""
