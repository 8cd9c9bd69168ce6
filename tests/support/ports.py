"""Ports for jobs that are told their address before they begin to listen."""

import errno
import socket

# Linux gives ports from 32768 on to connections and to `bind` with port 0, so one of those may be
# taken before the job listens. `launch` derives its ports for srun from 20000 to 29999.
_PORTS = range(12000, 20000)
_claims = []


def free_port():
    """A port that nothing listens on, and that no other caller gets while this process lives."""
    for port in _PORTS:
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0d2_tracking tests port {port}")  # An abstract name, released on exit.
            socket.create_server(("", port)).close()
        except OSError as error:
            claim.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            _claims.append(claim)
            return port
    raise OSError(f"No port in {_PORTS} is free.")


def free_url():
    """A `dist_url` on a free port. detectron2's "auto" picks one that may be taken meanwhile."""
    return f"tcp://127.0.0.1:{free_port()}"
