"""Telling errors that follow from another process's end from those that cause one."""

# What a rank sees when the trouble is in another process.
_SYMPTOMS = (
    "by peer",
    "connection closed",
    "connection reset",
    "broken pipe",
    "gloo/transport",
    "nccl",
    "dataloader worker (pid",
    "pin memory thread exited",
)


def is_symptom(error: BaseException | None) -> bool:
    """Return whether it may be the mere effect of the end of another rank or of a loader worker."""
    if isinstance(error, ConnectionError | EOFError):
        return True
    if isinstance(error, FileNotFoundError):  # The socket over which a worker hands over its tensors.
        return error.filename is None
    return isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _SYMPTOMS)
