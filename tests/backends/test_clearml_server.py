"""The stand-in is held to a real server's recorded traffic, and serves the SDK's own classes."""

import contextlib
import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import requests

from tests.support.clearml_server import ACCESS_KEY, SECRET_KEY, ClearMLServer
from tests.support.trackers.clearml import IGNORE_SDK_WARNINGS

pytestmark = IGNORE_SDK_WARNINGS
TRANSCRIPT = Path(__file__).parents[3] / "shared/reference/clearml-transcript.jsonl"
# They differ from one call to the next, or are statistics that the stand-in does not keep in full.
_UNCOMPARED = {"token", "scroll_id", "company", "parent", "path", "last_metrics", "metric_stats"}
_UNCOMPARED |= {"active_duration"}


class Replay:
    def __init__(self, server):
        self.server = server
        self.ids = {}

    def fill(self, content):
        text = re.sub(r"<id\d+>", self._id, json.dumps(content)).replace("<FILES>", self.server.files_url)
        return json.loads(re.sub(r'"<bare (\w+)>"', r"\1", text))

    def _id(self, match):
        if match[0] not in self.ids:  # The recording left out the calls that set up its error cases.
            self.ids[match[0]] = self.post("/tasks.create", {"name": "unrecorded"}).json()["data"]["id"]
            self.post("/tasks.started", {"task": self.ids[match[0]]})
            if self.exchange["endpoint"].endswith("publish"):
                self.post("/tasks.stopped", {"task": self.ids[match[0]]})
        return self.ids[match[0]]

    def post(self, path, request, **options):
        lines = isinstance(request, list)
        body = "\n".join(map(json.dumps, request)) if lines else json.dumps(request)
        headers = {"Content-Type": "application/json-lines" if lines else "application/json"}
        headers["Authorization"] = f"Bearer {self.server.token}"
        return requests.post(self.server.api_url + path, data=body, headers=headers, **options)

    def play(self, exchange):
        self.exchange = exchange
        request = self.fill(exchange["request"])
        if exchange["endpoint"] == "files:/":
            name = re.search(r'name="(.*?)"', request["multipart"][0])[1]
            headers = {"Authorization": f"Bearer {self.server.token}"} if exchange["auth"] else {}
            return requests.post(self.server.files_url, files={name: b"content"}, headers=headers)
        if exchange["auth"] == "Basic":
            key = "unknown" if exchange.get("step") == "bad credentials" else ACCESS_KEY
            return self.post(exchange["endpoint"], request, auth=(key, SECRET_KEY))
        reply = self.post(exchange["endpoint"], request)
        if reply.ok and exchange["endpoint"].endswith(".create"):
            self.ids[exchange["reply"]["data"]["id"]] = reply.json()["data"]["id"]
        return reply


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if key not in _UNCOMPARED}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    return "a time" if isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\dT", value) else value


@pytest.mark.skipif(not TRANSCRIPT.exists(), reason="needs a real server's transcript beside the checkout")
def test_the_stand_in_answers_as_the_real_server_did():
    exchanges = [json.loads(line) for line in TRANSCRIPT.read_text().splitlines()[1:]]
    with contextlib.closing(ClearMLServer()) as server:
        replay = Replay(server)
        for line, exchange in enumerate(exchanges, 2):
            reply, recorded = replay.play(exchange), exchange["reply"]
            where = f"line {line}: {exchange['endpoint']}"
            assert reply.status_code == exchange["status"], where
            if isinstance(recorded, dict):
                assert reply.json()["meta"]["result_subcode"] == recorded["meta"]["result_subcode"], where
                assert comparable(reply.json()["data"]) == replay.fill(comparable(recorded["data"])), where
            elif reply.ok:
                assert reply.json() == replay.fill(recorded), where


NATIVE = """
import json, sys
import numpy
from clearml import OutputModel, Task
from clearml.utilities.check_updates import CheckPackageUpdates

CheckPackageUpdates._package_version_checked = True  # No setting keeps it off the internet.
Task.force_requirements_env_freeze(requirements_file="requirements.txt")
task = Task.init(sys.argv[1], "native", output_uri=True, auto_connect_frameworks=False,
                 auto_resource_monitoring=False, auto_connect_streams=False)
task.connect({"rate": 0.5})
task.connect_configuration({"a": 1}, name="own")
logger = task.get_logger()
logger.report_scalar("loss", "total", 0.25, iteration=3)
logger.report_single_value("AP", 37.5)
logger.report_text("hello", print_console=False)
logger.report_image("seen", "first", iteration=3, image=numpy.zeros((4, 4, 3), "uint8"))
logger.report_table("table", "rows", iteration=3, table_plot=[["a"], [1]])
task.upload_artifact("notes", "weights.pth", wait_on_upload=True)
OutputModel(task, name="final").update_weights("weights.pth", auto_delete_file=False, async_enable=False)
task.close()

task = Task.get_task(task.id)
stored = task.models["output"][0], task.artifacts["notes"]
with open("read.json", "w") as file:
    json.dump({
        "status": str(task.get_status()),
        "all": task.get_all_reported_scalars()["loss"]["total"]["y"],
        "sampled": task.get_reported_scalars()["loss"]["total"]["x"],
        "last": task.get_last_scalar_metrics()["loss"]["total"]["last"],
        "single": task.get_reported_single_values(),
        "console": "hello" in "".join(task.get_reported_console_output(100)),
        "plots": [plot["metric"] for plot in task.get_reported_plots()],
        "parameters": task.get_parameters(),
        "config": task.get_configuration_object_as_dict("own"),
        "files": [open(item.get_local_copy()).read() for item in stored],
    }, file)
"""


@pytest.mark.slow
def test_the_sdks_own_task_logger_and_models_work_against_the_server(clearml_tracker, tmp_path):
    tracker = clearml_tracker
    weights = uuid.uuid4().hex
    for name, text in {"native.py": NATIVE, "weights.pth": weights, "requirements.txt": "clearml"}.items():
        (tmp_path / name).write_text(text)
    # With its defaults `Task.init` sometimes deadlocks.
    tracker.config_file.write_text(
        "sdk.development { vcs_repo_detect_async: false, report_use_subprocess: false }"
    )
    env = os.environ | tracker.env | {"HOME": str(tmp_path)}
    subprocess.run([sys.executable, "native.py", tracker.project], cwd=tmp_path, env=env, check=True)
    assert json.loads((tmp_path / "read.json").read_text()) == {
        "status": "completed",
        "all": [0.25],
        "sampled": [3],
        "last": 0.25,
        "single": {"AP": 37.5},
        "console": True,
        "plots": ["table"],
        "parameters": {"General/rate": "0.5"},
        "config": {"a": 1},
        "files": [weights, weights],
    }
    (run,) = tracker.runs()
    assert [(at, image.size) for at, image in tracker.images(run)["seen/first"]] == [(3, (4, 4))]
    assert not (tracker.server and tracker.server.unknown_endpoints)
