import io
import os
import re
from pathlib import Path

import pytest
from PIL import Image

from d2_tracking import Run

from .base import TrackerUnderTest, rendered


class TensorBoardUnderTest(TrackerUnderTest):
    name = "tensorboard"
    writer = "TensorBoardWriter"
    project = "cells"
    abandoned_points = "removed"

    def __init__(self, root):
        self.env = {}
        self._root = root

    def runs(self, project=None):
        return sorted(folder.parent.name for folder in self._root.rglob("tracking/*/tensorboard"))

    def scalars(self, run):
        events = self.events(run)
        return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}

    def images(self, run):
        events = self.events(run)
        return {
            tag: [(e.step, Image.open(io.BytesIO(e.encoded_image_string))) for e in events.Images(tag)]
            for tag in events.Tags()["images"]
        }

    def texts(self, run):
        events = self.events(run)
        return {
            tag: [e.tensor_proto.string_val[0].decode() for e in events.Tensors(tag)]
            for tag in events.PluginTagToContent("text")
        }

    def tables(self, run):
        def cells(page):
            rows = [re.findall(r"<t[hd]>(.*?)</t[hd]>", row, re.DOTALL) for row in page.split("<tr>")[1:]]
            return [[rendered(cell).replace("–", "") for cell in row] for row in rows]

        pages = self._pages(run)
        return {
            tag: [(at, cells(page)) for at, page in each]
            for tag, each in pages.items()
            if "<table>" in each[0][1]
        }

    def shown_text(self, run):
        return "\n".join(rendered(page) for each in self._pages(run).values() for _, page in each)

    def _pages(self, run):
        from tensorboard.plugin_util import markdown_to_safe_html

        events = self.events(run)
        return {
            tag: [(e.step, markdown_to_safe_html(e.tensor_proto.string_val[0])) for e in events.Tensors(tag)]
            for tag in events.PluginTagToContent("text")
        }

    def parameters(self, run):
        from tensorboard.plugins.hparams import metadata

        content = self.events(run).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        found = metadata.parse_session_start_info_plugin_data(content).hparams
        return {
            name: str(getattr(value, value.WhichOneof("kind"))).removesuffix(".0")
            for name, value in found.items()
        }

    def config_text(self, run):
        return self.texts(run)["run/config"][-1].strip("`\n")

    def log(self, run):
        """As TensorBoard's default loader shows it: a later entry of a step replaces the earlier one."""
        events = self.events(run)
        tags = [tag for tag in events.PluginTagToContent("text") if tag.startswith("run/log")]
        shown = {(tag, e.step): e.tensor_proto.string_val[0] for tag in tags for e in events.Tensors(tag)}
        return b"\n".join(shown.values()).decode()

    def status(self, run):
        """TensorBoard has none of its own."""
        journal = Run.open(self._folder(run).parent)
        return journal.status, journal.reason

    def everything(self, run):
        return b"".join(file.read_bytes() for file in self._folder(run).iterdir())

    def events(self, run):
        from tensorboard.backend.event_processing import event_accumulator

        folder = self._folder(run)
        while True:  # The uploader may replace the file under the reader.
            before = os.listdir(folder)
            events = event_accumulator.EventAccumulator(
                str(folder), event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
            )
            try:
                events.Reload()
            finally:
                stable = os.listdir(folder) == before
            if stable:
                return events

    def _folder(self, run) -> Path:
        return next(self._root.rglob(f"{run}/tensorboard"))


@pytest.fixture
def tensorboard_tracker(tmp_path):
    return TensorBoardUnderTest(tmp_path)
