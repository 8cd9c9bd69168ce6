"""Finishing the uploads that outlast the first wait at a run's end."""

from detectron2.utils import comm

from ..plumbing.messages import logger
from .segment_writer import SegmentWriter


class LateUploads:
    """Waits for moving uploads at once in a job of one process, and otherwise when the process exits.

    Other ranks may be at their next collective, where NCCL gives up after ten minutes.
    """

    def __init__(self) -> None:
        self._segments: list[SegmentWriter] = []

    def wait_or_defer(self, segment: SegmentWriter, may_wait: bool) -> bool:
        """Let a closed segment's delivery go on while it moves. Return False if it has been given up."""
        if may_wait and comm.get_world_size() == 1:
            segment.finish_delivery()
        if not segment.is_moving:
            return segment.end_delivery()
        logger.info("The upload goes on in the background. Until it has ended, keep the output directory.")
        self._segments.append(segment)
        return True

    def finish(self) -> None:
        """Wait for those in the background. Without this call, their uploaders finish by themselves."""
        while self._segments:
            segment = self._segments.pop(0)
            segment.finish_delivery()
            segment.end_delivery()
