"""ClearML under test: the stand-in, or the real server that these variables name.

TEST_CLEARML_API_HOST, TEST_CLEARML_FILES_HOST, TEST_CLEARML_ACCESS_KEY, TEST_CLEARML_SECRET_KEY
"""

import contextlib
import functools
import io
import json
import os
import time
import urllib.request
import uuid

import pytest
from PIL import Image

from tests.support.clearml_server import ACCESS_KEY, SECRET_KEY, ClearMLServer
from tests.support.clearml_server.driver import Driver
from tests.support.proxy import FaultyProxy
from tests.support.trackers.base import TrackerUnderTest, rendered

IGNORE_SDK_WARNINGS = pytest.mark.filterwarnings("ignore::DeprecationWarning:(clearml|pyparsing)")
_EVENT_TYPES = ("training_stats_scalar", "training_debug_image", "plot")


class ClearMLTracker(TrackerUnderTest):
    name = "clearml"
    writer = "ClearMLWriter"
    abandoned_points = "overwritten"

    def __init__(self, api_url, files_url, key, secret, directory, server=None):
        self.server = server  # The stand-in; None against a real server.
        self.project = f"test-{uuid.uuid4().hex[:12]}"
        self.proxy = FaultyProxy(api_url)
        self.files_proxy = FaultyProxy(files_url)
        self.config_file = directory / "clearml.conf"  # Keeps the developer's own out of the tests.
        self.config_file.write_text("sdk {}\n")
        self._login = {"host": api_url, "api_key": key, "secret_key": secret}
        self._files_url = files_url
        self.env = {
            "CLEARML_API_HOST": self.proxy.url,
            "CLEARML_FILES_HOST": self.files_proxy.url,
            "CLEARML_WEB_HOST": "http://127.0.0.1:8080",
            "CLEARML_API_ACCESS_KEY": key,
            "CLEARML_API_SECRET_KEY": secret,
            "CLEARML_CONFIG_FILE": str(self.config_file),
            "CLEARML_CACHE_DIR": str(directory / "cache"),
        }

    @functools.cached_property
    def session(self):
        from clearml.backend_api import Session

        return Session(**self._login, http_retries_config={"total": 0})

    def call(self, endpoint, **request):
        reply = self.session.send_request(*endpoint.split("."), json=request)
        assert reply.ok, reply.text
        return reply.json()["data"]

    def task(self, run):
        return self.call("tasks.get_by_id", task=run)["task"]

    def events(self, run, type):
        events, scroll = [], {}
        while True:
            page = self.call("events.get_task_events", task=run, event_type=type, batch_size=10000, **scroll)
            events += page["events"]
            if len(page["events"]) < 10000:
                return events
            scroll = {"scroll_id": page["scroll_id"]}

    def download(self, url):
        url = url.replace(self.files_proxy.url, self._files_url)
        request = urllib.request.Request(url, headers=self.session.add_auth_headers({}))
        with urllib.request.urlopen(request, timeout=60) as reply:
            return reply.read()

    def _series(self, run, type, read):
        series = {}
        for event in self.events(run, type):
            if event["iter"] >= 0:  # Single values are scalars at a negative iteration: see `summary`.
                name = f"{event['metric']}/{event['variant']}"
                series.setdefault(name, []).append((event["iter"], read(event)))
        return series

    def runs(self, project=None):
        projects = self.call("projects.get_all", only_fields=["id", "name"], search_hidden=True)["projects"]
        # A name under three characters is padded, since the server refuses it.
        ids = [p["id"] for p in projects if p["name"] == (project or self.project).ljust(3, "_")]
        if not ids:
            return []
        found = self.call(
            "tasks.get_all", project=ids, order_by=["created"], only_fields=["id"], search_hidden=True
        )
        return [task["id"] for task in found["tasks"]]

    def scalars(self, run):
        return self._series(run, "training_stats_scalar", lambda event: event["value"])

    def images(self, run):
        return self._series(
            run, "training_debug_image", lambda event: Image.open(io.BytesIO(self.download(event["url"])))
        )

    def plots(self, run):
        """{title: [(iteration, Plotly figure), ...]}"""
        series = {}
        plots = self.call("events.get_task_plots", task=run, iters=100, no_scroll=True)["plots"]
        for plot in sorted(plots, key=lambda plot: plot["iter"]):
            series.setdefault(plot["metric"], []).append((plot["iter"], json.loads(plot["plot_str"])))
        return series

    def tables(self, run):
        def cells(table):
            headings = table["header"]["values"]
            columns = table["cells"]["values"][: len(headings)]  # Any others only make the table wider.
            rows = [headings, *zip(*columns, strict=True)]
            return [[rendered(str(cell).replace("<br>", "\n")) for cell in row] for row in rows]

        return {
            name: [(at, cells(figure["data"][0])) for at, figure in figures]
            for name, figures in self.plots(run).items()
            if figures[0][1]["data"][0]["type"] == "table"
        }

    def shown_text(self, run):
        return self.log(run)

    def artifacts(self, run):
        found = {}
        for item in self.task(run)["execution"]["artifacts"]:
            at = int(dict(item["display_data"])["d2_tracking iteration"])
            file_name = item["type_data"]["preview"].rpartition(" - ")[0]
            found[item["key"].removesuffix(f" (iteration {at})"), at] = file_name, self.download(item["uri"])
        return found

    def summary(self, run):
        tasks = self.call("events.get_task_single_value_metrics", tasks=[run])["tasks"]
        return {value["variant"]: value["value"] for task in tasks for value in task["values"]}

    def parameters(self, run):
        return {name: p["value"] for name, p in self.task(run)["hyperparams"].get("Config", {}).items()}

    def config_text(self, run):
        return self.task(run)["configuration"].get("config.yaml", {}).get("value", "")

    def log(self, run):
        page = self.call("events.get_task_log", task=run, navigate_earlier=False, batch_size=10000)
        return "".join(event["msg"] + "\n" for event in page["events"])

    def status(self, run):
        task = self.task(run)
        status = "running" if task["status"] == "in_progress" else task["status"]
        return status, task.get("status_reason", "")

    def output_models(self, run):
        """{name: the model's document}"""
        items = self.task(run)["models"].get("output", [])
        return {i["name"]: self.call("models.get_by_id", model=i["model"])["model"] for i in items}

    def input_models(self, run):
        """[(name, the model's id), ...]"""
        return [(item["name"], item["model"]) for item in self.task(run)["models"].get("input", [])]

    def models(self, run):
        return {name: self.download(model["uri"]) for name, model in self.output_models(run).items()}

    def everything(self, run):
        events = {type: self.events(run, type) for type in _EVENT_TYPES}
        stored = [self.task(run), self.output_models(run), self.summary(run), self.plots(run), events]
        files = [self.download(event["url"]) for event in events["training_debug_image"]]
        text = json.dumps(stored, ensure_ascii=False) + self.log(run)
        return b"\n".join([text.encode(), *files, *self.models(run).values()])

    def delete(self, run):
        self.call("tasks.delete", task=run, force=True)

    def abort(self, run):
        self.call("tasks.stop", task=run)

    def publish(self, run):
        self.call("tasks.publish", task=run, force=True)

    def claim_for_agent(self, run):
        """Make the server believe that an agent runs the task, so that Abort only asks it to stop."""
        self.call("tasks.update", task=run, system_tags=[])
        self.call("workers.status_report", worker=self.project, task=run, timestamp=int(time.time() * 1000))

    def clone(self, run, edits=None, arguments=""):
        """As in the UI: edits change a parameter's value alone, and arguments go after the script's path."""
        clone = self.call("tasks.clone", task=run)["id"]
        task = self.task(clone)
        for path, value in (edits or {}).items():
            section, _, name = path.rpartition("/")
            section = section or "Config"
            item = task["hyperparams"].get(section, {}).get(name, {"section": section, "name": name})
            self.call("tasks.edit_hyper_params", task=clone, hyperparams=[item | {"value": value}])
        if arguments:
            entry_point = f"{task['script']['entry_point']} {arguments}"
            self.call("tasks.edit", task=clone, script={"entry_point": entry_point})
        return clone

    def stop_as_non_responsive(self, run):
        if self.server:
            self.server.stop_as_non_responsive(run)
        else:  # A real server's watchdog takes two hours, so leave what it would.
            why = "Forced stop (non-responsive)"
            self.call("tasks.stopped", task=run, status_reason=why, status_message=why)

    def carries_scalars(self, path, body):
        return path.endswith("events.add_batch") and b"training_stats_scalar" in body

    def close(self):
        self.proxy.close()
        self.files_proxy.close()


@pytest.fixture
def clearml_tracker(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clearml")
    with contextlib.ExitStack() as stack:
        if "TEST_CLEARML_API_HOST" in os.environ:
            names = ("API_HOST", "FILES_HOST", "ACCESS_KEY", "SECRET_KEY")
            tracker = ClearMLTracker(*(os.environ[f"TEST_CLEARML_{name}"] for name in names), directory)
        else:
            server = stack.enter_context(contextlib.closing(ClearMLServer()))
            tracker = ClearMLTracker(
                server.api_url, server.files_url, ACCESS_KEY, SECRET_KEY, directory, server
            )
        yield stack.enter_context(contextlib.closing(tracker))


@pytest.fixture
def clearml(clearml_tracker, monkeypatch, tmp_path):
    """A `Driver`, with this process's environment pointing at the tracker."""
    for name, value in clearml_tracker.env.items():
        monkeypatch.setenv(name, value)
    return Driver(clearml_tracker, tmp_path)
