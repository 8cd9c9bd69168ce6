"""W&B under test: the real SDK against the stand-in, read back with `wandb.Api`."""

import io
import json
import pickle
from collections import defaultdict

import pytest
from PIL import Image

from tests.support.proxy import FaultyProxy
from tests.support.wandb_server import API_KEY, WandbServer
from tests.support.wandb_server.reader import Reader, private_home

from .base import TrackerUnderTest, rendered

_STATUSES = {"finished": "completed", "preempted": "stopped", "killed": "stopped"}


class WandbUnderTest(TrackerUnderTest):
    name = "wandb"
    writer = "WandbWriter"
    project = "cells"  # Each test has a server of its own.
    abandoned_points = "kept"

    def __init__(self, server, proxy, reader, home):
        self.server = server
        self.proxy = proxy
        self._reader = reader
        self.env = private_home(home) | {
            "WANDB_BASE_URL": proxy.url,
            "WANDB_API_KEY": API_KEY,
            "WANDB_MODE": "online",
            "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "1",  # wandb-core rounds down, and reads 0 as 15.
            "WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL": "1",
        }

    def read(self, what, run, *arguments):
        return self._reader.ask(self.server.url, self.project, what, run, *arguments)

    def runs(self, project=None):
        return self._reader.ask(self.server.url, project or self.project, "runs")

    def series(self, run):
        """Each key's values against the axis that the run declares for it, as W&B's charts have them."""
        rows = self.read("history", run)
        series = defaultdict(list)
        for row in rows:
            axis = next((name for name in ("detectron2/iteration", "iteration") if name in row), None)
            for key, value in row.items():
                if axis and key != axis and not key.startswith("_"):
                    series[key].append((row[axis], value))
        return {key: sorted(points, key=lambda point: point[0]) for key, points in series.items()}

    def axes(self, run):
        """{key: the key that W&B plots it against}"""
        metrics = self.read("overview", run)["rawconfig"]["_wandb"].get("m", [])
        return {m.get("1") or m["2"]: metrics[m["5"] - 1]["1"] for m in metrics if "5" in m}

    def scalars(self, run):
        return {
            key: [(iteration, float(value)) for iteration, value in points]
            for key, points in self.series(run).items()
            if not isinstance(points[0][1], dict)
        }

    def images(self, run):
        series, files = self.series(run), self.read("files", run)
        return {
            key: [(i, Image.open(io.BytesIO(files[v["path"]]))) for i, v in points if v["path"] in files]
            for key, points in series.items()
            if isinstance(first := points[0][1], dict)
            and first["_type"] == "image-file"
            and "boxes" not in first
        }

    def tables(self, run):
        def cells(content):
            table = json.loads(content)
            return [table["columns"], *(["" if c is None else str(c) for c in row] for row in table["data"])]

        return {
            key: [(at, cells(content)) for at, content in points]
            for key, points in self._media(run, "table-file").items()
        }

    def shown_text(self, run):
        pages = (page for points in self._media(run, "html-file").values() for _, page in points)
        return "\n".join(rendered(page.decode()) for page in pages)

    def artifacts(self, run):
        return {
            (each["metadata"]["name"], each["metadata"]["iteration"]): next(iter(each["files"].items()))
            for each in self.read("artifacts", run)
            if each["type"] == "file"
        }

    def _media(self, run, type):
        series, files = self.series(run), self.read("files", run)
        return {
            key: [(at, files[value["path"]]) for at, value in points]
            for key, points in series.items()
            if isinstance(points[0][1], dict) and points[0][1]["_type"] == type
        }

    def parameters(self, run):
        return dict(_leaves(self.read("overview", run)["config"]))

    def config_text(self, run):
        files = self.read("files", run)
        return files[max(name for name in files if name.startswith("detectron2/config"))].decode()

    def log(self, run):
        return "".join(line + "\n" for line in self.read("log", run))

    def status(self, run):
        overview = self.read("overview", run)
        state = overview["state"]
        return _STATUSES.get(state, state), overview["summary_metrics"].get("detectron2/reason", "")

    def everything(self, run):
        return pickle.dumps(self.server.store)

    def models(self, run):
        return {
            name.rpartition(".")[0]: content
            for artifact in self.read("artifacts", run)
            if artifact["type"] == "model"
            for name, content in artifact["files"].items()
            if name != "config.yaml"
        }

    def delete(self, run):
        self.read("delete", run)

    def carries_scalars(self, path, body):
        return path.endswith("/file_stream") and b"wandb-history.jsonl" in body


def _leaves(tree, prefix=""):
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value)


@pytest.fixture(scope="session")
def wandb_reader(tmp_path_factory):
    reader = Reader(tmp_path_factory.mktemp("wandb-reader"))
    yield reader
    reader.close()


@pytest.fixture
def wandb_tracker(wandb_reader, tmp_path_factory):
    server = WandbServer()
    proxy = FaultyProxy(server.url)
    server.upload_url = proxy.url
    yield WandbUnderTest(server, proxy, wandb_reader, tmp_path_factory.mktemp("wandb-home"))
    proxy.close()
    server.close()
    assert not server.unknown
