import socket

import pytest

from d2_tracking.ranks.lifelines import Lifelines
from tests.support.waiting import wait_for


@pytest.fixture
def lines():
    """Those of ranks 0 and 1, connected."""
    first, second = Lifelines(0, "127.0.0.1"), Lifelines(1, "127.0.0.1")
    first.invitation = first.listen()
    second.attach(*first.invitation)
    yield first, second
    first.close()
    second.close()


def settle(lines, sockets):
    wait_for(lambda: lines.check() or len(lines.sockets) == sockets, pause=0.001)


@pytest.mark.parametrize("goodbye", [True, False])
@pytest.mark.parametrize("leaver", [0, 1])
def test_only_a_rank_that_leaves_without_a_goodbye_has_died(lines, leaver, goodbye):
    settle(lines[0], 2)
    lines[leaver].close(goodbye)
    settle(other := lines[1 - leaver], leaver)
    assert (other.dead and other.dead.rank) == (None if goodbye else leaver)


@pytest.mark.parametrize("text", [b"", b"GET / HTTP/1.0\n", b'["another job", 3, "node"]\n', b"7\n"])
def test_a_connection_from_outside_the_job_is_no_rank(lines, text):
    with socket.create_connection(("127.0.0.1", lines[0].invitation[0])) as outsider:
        settle(lines[0], 3)
        outsider.sendall(text)
    settle(lines[0], 2)
    assert lines[0].dead is None
