"""What the parametrised suites need from a tracker.

A tracker joins them with a module here that has a function-scoped fixture `<name>_tracker`, which
yields a `TrackerUnderTest`. `run` below is the tracker's own id, as `d2-tracking status` gives it.
"""

import html
import re
from abc import ABC, abstractmethod


def rendered(markup):
    """The text that a browser shows."""
    return html.unescape(re.sub(r"<[^>]*>", "", str(markup)))


class TrackerUnderTest(ABC):
    name: str  # As in `--to`.
    writer: str  # The writer's class name.
    project: str  # Used by this test alone.
    env: dict  # Points a job at the server, through `proxy`.
    proxy = None  # A `FaultyProxy`; None where there is no server. Reading back goes around it.
    # What a resume leaves of the abandoned attempt: "removed", "overwritten" (at equal iterations) or "kept".
    abandoned_points: str

    @abstractmethod
    def runs(self, project=None):
        """The ids of the project's runs, oldest first."""

    @abstractmethod
    def scalars(self, run):
        """{the tracker's name for a series: [(iteration, value), ...]}, by iteration, with any repeats."""

    @abstractmethod
    def images(self, run):
        """{the tracker's name for a series: [(iteration, PIL image), ...]}, likewise."""

    @abstractmethod
    def parameters(self, run):
        """{the tracker's name for a config key: its value as text}"""

    @abstractmethod
    def config_text(self, run):
        """The attached config file."""

    @abstractmethod
    def log(self, run):
        """The training log."""

    @abstractmethod
    def status(self, run):
        """(status in our words, reason)"""

    @abstractmethod
    def everything(self, run):
        """All that the tracker stores about the run, files included, as bytes to search for secrets."""

    @abstractmethod
    def tables(self, run):
        """{the tracker's name for a table: [(iteration, [headings, *rows] as people see them), ...]}"""

    @abstractmethod
    def shown_text(self, run):
        """All texts as people see them, joined. What a tracker would take for markup is missing."""

    def artifacts(self, run):
        """{(name, iteration): (file name, bytes)} of what `put_file` was given."""
        return {}

    def models(self, run):
        """{checkpoint name: bytes of the newest upload}"""
        return {}

    def delete(self, run):
        raise NotImplementedError

    def carries_scalars(self, path, body):
        """Whether a request through the proxy delivers scalars."""
        raise NotImplementedError
