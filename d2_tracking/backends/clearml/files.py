"""Images, checkpoints and artifacts: the file to storage, then its address to the task."""

import mimetypes
import re
from datetime import datetime, timezone
from pathlib import Path

from ...journal.records import Artifact, Checkpoint, Image
from .. import display
from ..base import DEFAULT_PROJECT
from . import events, names
from .api import Json
from .storage import Storage
from .task import TaskClient

_MODEL_TAG = "d2_tracking"  # Tells our models from those that the user's own `Task` has registered.
_ITERATION = "d2_tracking iteration"  # Likewise for artifacts, in their metadata.


class Files:
    """Uploads a task's images, models and artifacts, and registers them with it."""

    def __init__(self, task: TaskClient) -> None:
        self._task = task
        self._storage = Storage(task.api)

    def add_image(self, image: Image, file: Path) -> None:
        # The server keys an image by its file too, so only the same name replaces an earlier attempt.
        key = f"{self._task_folder()}/metrics/{names.file_name(image.name)}/{image.iteration:08d}.png"
        destination = self._task.settings.recorded("image_destination") or self._storage.file_server()
        url = self._storage.upload(file, destination, key)
        event = events.placed("training_debug_image", names.image_place(image.name), image.iteration)
        self._task.add_events([event | {"key": key, "url": url, "timestamp": events.timestamp(image)}])

    def add_model(self, checkpoint: Checkpoint, file: Path) -> None:
        api, stem = self._task.api, names.file_name(checkpoint.name)
        state = self._task.state("output")
        query = {"task": [state["id"]], "system_tags": [_MODEL_TAG], "only_fields": ["id", "uri", "ready"]}
        # By their files, since users rename tasks and models.
        same_file = re.compile(rf"/models/{re.escape(stem)}(\.\d{{1,4}})?\.[^./]+$")
        models = api.call("models.get_all", **query)["models"]
        earlier = [model for model in models if same_file.search(model.get("uri", ""))]
        # A published model is a promise to others, so it keeps its file and a new one is made beside it.
        drafts = [model["id"] for model in earlier if not model.get("ready")]
        published = len(earlier) - len(drafts)
        stem += f".{published + 1}" if published else ""
        key = f"{self._task_folder()}/models/{stem}{file.suffix or '.pth'}"
        fields = _model_fields(checkpoint) | {
            "uri": self._storage.upload(file, self._destination(state), key)
        }
        state = self._task.state("models")  # The upload may have taken long.
        if drafts:
            model = drafts[0]
            api.call("models.edit", model=model, **fields)
        else:
            # Without `ready` the server would publish it.
            fields |= {"project": state.get("project"), "system_tags": [_MODEL_TAG], "ready": False}
            name = display.model_name(state["name"], checkpoint.name)
            model = self._task.call("models.create", name=name, **fields)["id"]
        self._list_as_output(state, names.task_name(checkpoint.name), model)

    def add_artifact(self, artifact: Artifact, file: Path) -> None:
        folder = f"{self._task_folder()}/artifacts/{names.file_name(artifact.name)}/{artifact.iteration:08d}"
        key = f"{folder}/{re.sub(r'[^A-Za-z0-9_.-]', '_', file.name)}"
        item = {
            "key": artifact.name,
            "type": "custom",  # As the SDK calls any file.
            "mode": "output",
            "uri": self._storage.upload(file, self._destination(self._task.state("output")), key),
            "content_size": artifact.size,
            "hash": artifact.sha256,
            "timestamp": int(artifact.time),
            "type_data": {
                "preview": f"{file.name} - {artifact.size:,} bytes\n",
                "content_type": mimetypes.guess_type(key)[0] or "application/octet-stream",
            },
            "display_data": [[_ITERATION, str(artifact.iteration)]],
        }
        state = self._task.state("execution.artifacts")  # The upload may have taken long.
        held = {each["key"]: each for each in state.get("execution", {}).get("artifacts", [])}
        changed = _keyed(item, held.get(artifact.name))
        if state["status"] == "in_progress":
            self._task.call("tasks.add_or_update_artifacts", force=True, artifacts=list(changed.values()))
        else:  # An ended task refuses that call.
            self._task.call("tasks.edit", force=True, execution={"artifacts": [*(held | changed).values()]})

    def _list_as_output(self, state: Json, name: str, model: str) -> None:
        if state["status"] == "in_progress":
            self._task.call("tasks.add_or_update_model", name=name, model=model, type="output")
            return
        # An ended task refuses that call.
        models = state.get("models", {})
        others = [item for item in models.get("output", []) if item["name"] != name]
        item = {"name": name, "model": model, "updated": datetime.now(timezone.utc).isoformat()}
        self._task.call("tasks.edit", force=True, models=models | {"output": [*others, item]})

    def _task_folder(self) -> str:
        memory = self._task.target.memory
        if memory["folder"] is None:
            # Remembered, so that moving the task in the UI moves no file.
            memory["folder"] = f"{names.file_name(self._project_name())}/{self._task.target.id}"
        return str(memory["folder"])

    def _project_name(self) -> str:
        """Return the task's project. Only the server knows that of a task which we did not make."""
        if self._task.settings.is_our_task:
            return self._task.target.project or DEFAULT_PROJECT
        return self._of_project(self._task.state(), "name") or DEFAULT_PROJECT

    def _of_project(self, state: Json, field: str) -> str:
        query = {"id": [state.get("project")], "only_fields": ["id", field], "search_hidden": True}
        found = self._task.api.call("projects.get_all", **query)["projects"] if state.get("project") else []
        return str(found[0].get(field) or "") if found else ""

    def _destination(self, state: Json) -> str:
        """Return where models go, by the SDK's order of precedence."""
        if own := state.get("output", {}).get("destination"):
            return str(own)
        of_project = self._of_project(state, "default_output_destination")
        return str(of_project or self._task.settings.default_output_uri() or self._storage.file_server())


def _keyed(new: Json, held: Json | None) -> dict[str, Json]:
    """Return the artifacts to store. A task has one for each key, so only the latest gets the plain name."""

    def iteration(item: Json) -> int | None:
        found = (int(pair[1]) for pair in item.get("display_data") or () if pair[0] == _ITERATION)
        return next(found, None)

    def dated(item: Json) -> Json:
        return item | {"key": f"{item['key']} (iteration {iteration(item)})"}

    if held is None or (earlier := iteration(held)) == iteration(new):
        items = [new]
    elif earlier is not None and earlier < (iteration(new) or 0):
        items = [dated(held), new]
    else:
        items = [dated(new)]
    return {item["key"]: item for item in items}


def _model_fields(checkpoint: Checkpoint) -> Json:
    facts = {**checkpoint.metrics, "iteration": checkpoint.iteration}
    # The server refuses a label that is empty or starts with "$".
    labels = [f" {name}" if name[:1] in ("", "$") else name for name in checkpoint.classes]
    return {
        "framework": "PyTorch",
        "comment": f"Saved at iteration {checkpoint.iteration}",
        "design": {"design": checkpoint.config},
        "labels": {name: index for index, name in enumerate(labels)},
        "metadata": {
            key: {"key": key, "type": type(value).__name__, "value": str(value)}
            for key, value in facts.items()
        },
    }
