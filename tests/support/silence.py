"""Showing that a wait is short by the order of events, with no stopwatch."""

from . import toy
from .checks import WAITING
from .waiting import wait_for


def assert_ends_before_the_silence_is_reported(start, tracker, job):
    """Let a job go on from its gate while the server is frozen, and see it end before a later event.

    That event is the warning of a second job, which only waits for the same server. No wait of the first
    job can put it off, and it comes after 15 s of silence: sooner than any request is given up.
    """
    witness = start.function(toy.job(tracker, pause_at=[25], output_dir="witness"), tracker.env)
    witness.reach(25)
    wait_for(lambda: tracker.proxy.held, "a request to the server")
    job.go()
    wait_for(lambda: job.poll() is not None or WAITING in witness.output, "the job's end")
    assert job.poll() is not None, f"the job is still waiting\n{job.output[-3000:]}"
