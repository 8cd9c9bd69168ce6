"""Delivers images, checkpoints and artifacts: each file goes to a store, and then its URL to the task.

The model that a job has started from is on a store already, and is only listed in the task.
"""

import mimetypes
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from ...journal.records import Artifact, Checkpoint, Image
from .. import display
from ..base import DEFAULT_PROJECT
from . import events, names
from .api import Json
from .storage import Storage
from .task import TaskClient

_MODEL_TAG = "d2_tracking"  # Tells our models from those that the user's own `Task` has registered.
_ITERATION = "d2_tracking iteration"  # In an artifact's metadata. The user's own artifacts lack it.


class Files:
    """Uploads a task's images, models and artifacts, and registers them with it."""

    def __init__(self, task: TaskClient) -> None:
        self._task = task
        self._storage = Storage(task.api)

    def add_image(self, image: Image, file: Path) -> None:
        """Deliver an image as a debug sample."""
        # The server keys an image by its file too, so a resend must use the same path to replace it.
        folder = f"{self._task_folder()}/metrics/{names.file_name(image.name)}"
        key = f"{folder}/{image.iteration:08d}{file.suffix}"
        destination = self._task.settings.recorded("image_destination") or self._storage.file_server()
        url = self._storage.upload(file, destination, key)
        place = names.image_place(image.name)
        event = events.event_at("training_debug_image", place, image.iteration, key=key, url=url)
        event["timestamp"] = events.timestamp(image)
        self._task.add_events([event])

    def add_model(self, checkpoint: Checkpoint, file: Path) -> None:
        """Deliver a checkpoint as an output model. It replaces an unpublished model of the same name."""
        state = self._task.state("output")
        stem = names.file_name(checkpoint.name)
        earlier = self._models_stored_as(stem)
        drafts = [model["id"] for model in earlier if not model.get("ready")]
        # Others rely on a published model, so it keeps its file and the new one gets a numbered name.
        published = len(earlier) - len(drafts)
        if published:
            stem += f".{published + 1}"
        key = f"{self._task_folder()}/models/{stem}{file.suffix or '.pth'}"
        fields = _model_fields(checkpoint)
        fields["uri"] = self._storage.upload(file, self._destination(state), key)

        state = self._task.state("models")  # The upload may have taken long.
        if drafts:
            model = drafts[0]
            self._task.api.call("models.edit", model=model, **fields)
        else:
            # Unless `ready` is False, the server publishes the model.
            fields |= {"project": state.get("project"), "system_tags": [_MODEL_TAG], "ready": False}
            name = display.model_name(state["name"], checkpoint.name)
            model = self._task.call("models.create", name=name, **fields)["id"]
        self._list_model(state, "output", checkpoint.name, model)

    def add_input_model(self, url: str) -> None:
        """List the model that is registered at a URL among the task's inputs, unless the task has it.

        As in the SDK, that is the newest one that is not archived, and it is listed under its file's name.
        """
        query = {"uri": [url], "system_tags": ["-archived"], "order_by": ["-created"]}
        found = self._task.api.call("models.get_all", only_fields=["id"], **query)["models"]
        if not found:
            return
        state = self._task.state("models")
        listed = {item["model"] for items in state.get("models", {}).values() for item in items}
        if listed.isdisjoint(model["id"] for model in found):
            self._list_model(state, "input", Path(url).stem, found[0]["id"])

    def add_artifact(self, artifact: Artifact, file: Path) -> None:
        """Deliver a file that was given to `put_file`."""
        folder = f"{self._task_folder()}/artifacts/{names.file_name(artifact.name)}/{artifact.iteration:08d}"
        key = f"{folder}/{re.sub(r'[^A-Za-z0-9_.-]', '_', file.name)}"
        url = self._storage.upload(file, self._destination(self._task.state("output")), key)
        item = {
            "key": artifact.name,
            "type": "custom",  # The SDK's type for any file.
            "mode": "output",
            "uri": url,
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
        stored = {each["key"]: each for each in state.get("execution", {}).get("artifacts", [])}
        changed = _artifacts_to_store(item, artifact.iteration, stored.get(artifact.name))
        if state["status"] == "in_progress":
            self._task.call("tasks.add_or_update_artifacts", force=True, artifacts=changed)
        else:  # An ended task refuses that call.
            stored |= {each["key"]: each for each in changed}
            self._task.call("tasks.edit", force=True, execution={"artifacts": list(stored.values())})

    def _models_stored_as(self, stem: str) -> list[Json]:
        """Return the models that we have made for this task whose file is `stem`, perhaps with a number.

        They are found by their files, since users rename tasks and models.
        """
        reply = self._task.api.call(
            "models.get_all",
            task=[self._task.target.id],
            system_tags=[_MODEL_TAG],
            only_fields=["id", "uri", "ready"],
        )
        same_file = re.compile(rf"/models/{re.escape(stem)}(\.\d{{1,4}})?\.[^./]+$")
        return [model for model in reply["models"] if same_file.search(model.get("uri", ""))]

    def _list_model(self, state: Json, side: Literal["input", "output"], name: str, model: str) -> None:
        """List a model among the task's inputs or outputs, in place of any other of this name."""
        name = names.task_name(name)
        if state["status"] == "in_progress":
            self._task.call("tasks.add_or_update_model", name=name, model=model, type=side)
            return
        # An ended task refuses that call. The edit leaves the other side as it is.
        others = [item for item in state.get("models", {}).get(side, []) if item["name"] != name]
        item = {"name": name, "model": model, "updated": datetime.now(timezone.utc).isoformat()}
        self._task.call("tasks.edit", force=True, models={side: [*others, item]})

    def _task_folder(self) -> str:
        """Return the task's folder on a store. It stays the same if the task is moved in the UI."""
        memory = self._task.target.memory
        if memory["folder"] is None:
            if self._task.settings.is_our_task:
                project = self._task.target.project
            else:  # Only the server knows the project of a task that we did not make.
                project = self._project_field(self._task.state(), "name")
            memory["folder"] = f"{names.file_name(project or DEFAULT_PROJECT)}/{self._task.target.id}"
        return str(memory["folder"])

    def _project_field(self, state: Json, field: str) -> str:
        """Return a field of the task's project, or "" if there is no such project or field."""
        if not state.get("project"):
            return ""
        projects = self._task.api.call(
            "projects.get_all", id=[state["project"]], only_fields=["id", field], search_hidden=True
        )["projects"]
        if not projects:
            return ""
        return str(projects[0].get(field) or "")

    def _destination(self, state: Json) -> str:
        """Return where models and artifacts go, by the SDK's order of precedence."""
        return str(
            state.get("output", {}).get("destination")
            or self._project_field(state, "default_output_destination")
            or self._task.settings.default_output_uri()
            or self._storage.file_server()
        )


def _artifacts_to_store(new: Json, iteration: int, stored: Json | None) -> list[Json]:
    """Return what to write to the task for a new artifact, given the one that is stored under its key.

    A task has one artifact for each key. The highest iteration gets the plain name, and the others are
    called `NAME (iteration N)`. An artifact that the user has uploaded keeps its name.
    """
    if stored is None:
        return [new]
    stored_iteration = _iteration_of(stored)
    if stored_iteration == iteration:
        return [new]
    if stored_iteration is not None and stored_iteration < iteration:
        return [_named_by_iteration(stored, stored_iteration), new]
    return [_named_by_iteration(new, iteration)]


def _iteration_of(artifact: Json) -> int | None:
    """Return the iteration of one of our artifacts, or None for a user's own."""
    for pair in artifact.get("display_data") or ():
        if pair[0] == _ITERATION:
            return int(pair[1])
    return None


def _named_by_iteration(artifact: Json, iteration: int) -> Json:
    return artifact | {"key": f"{artifact['key']} (iteration {iteration})"}


def _model_fields(checkpoint: Checkpoint) -> Json:
    labels = {}
    for index, name in enumerate(checkpoint.classes):
        if name[:1] in ("", "$"):  # The server refuses a label that is empty or starts with "$".
            name = f" {name}"
        labels[name] = index
    facts = {**checkpoint.metrics, "iteration": checkpoint.iteration}
    return {
        "framework": "PyTorch",
        "comment": f"Saved at iteration {checkpoint.iteration}",
        "design": {"design": checkpoint.config},
        "labels": labels,
        "metadata": {
            key: {"key": key, "type": type(value).__name__, "value": str(value)}
            for key, value in facts.items()
        },
    }
