"""Images and checkpoints: the file to storage, then its address to the task."""

import mimetypes
import os
from datetime import datetime, timezone
from pathlib import Path

from ...journal.records import Checkpoint, Image
from ..base import DEFAULT_PROJECT, Refused, Unavailable
from . import events, names
from .api import TIMEOUT, Json, root_cause
from .task import Task

_CURE = "Check the file server, and files_server in clearml.conf or CLEARML_FILES_HOST"
_MODEL_TAG = "d2_tracking"  # Tells our models from those that the user's own `Task` has registered.


class Files:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._folder: str | None = None

    def add_image(self, image: Image, file: Path) -> None:
        # The server keys an image by its file too, so only the same name replaces an earlier attempt.
        key = f"{self._task_folder()}/metrics/{names.file_name(image.name)}/{image.iteration:08d}.png"
        url = self._store(file, self._file_server(), key)
        event = events.placed("training_debug_image", names.image_place(image.name), image.iteration)
        self._task.add_events([event | {"key": key, "url": url, "timestamp": events.timestamp(image)}])

    def add_model(self, checkpoint: Checkpoint, file: Path) -> None:
        api, name = self._task.api, names.task_name(checkpoint.name)
        state = self._task.state("output")
        query = {"task": [state["id"]], "system_tags": [_MODEL_TAG], "only_fields": ["id", "name", "ready"]}
        earlier = [model for model in api.call("models.get_all", **query)["models"] if model["name"] == name]
        # A published model is a promise to others, so it keeps its file and a new one is made beside it.
        drafts = [model["id"] for model in earlier if not model.get("ready")]
        published = len(earlier) - len(drafts)
        stem = names.file_name(checkpoint.name) + (f".{published + 1}" if published else "")
        key = f"{self._task_folder()}/models/{stem}{file.suffix or '.pth'}"
        destination = state.get("output", {}).get("destination") or self._default_destination()
        fields = _model_fields(checkpoint) | {"name": name, "uri": self._store(file, destination, key)}
        state = self._task.state("models")  # The upload may have taken long.
        if drafts:
            model = drafts[0]
            api.call("models.edit", model=model, **fields)
        else:
            # Without `ready` the server would publish it.
            fields |= {"project": state.get("project"), "system_tags": [_MODEL_TAG], "ready": False}
            model = self._task.call("models.create", **fields)["id"]
        self._list_as_output(state, name, model)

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
        if self._folder is None:
            # From the journal, not the server, so that renaming the task in the UI moves nothing.
            target = self._task.target
            self._folder = f"{names.file_name(target.project or DEFAULT_PROJECT)}/{target.id}"
        return self._folder

    def _file_server(self) -> str:
        session = self._task.api.session
        try:
            return str(session.get_files_server_host(session.config))
        except ValueError:
            raise Unavailable(
                "the file server is unknown. Set files_server in clearml.conf, or CLEARML_FILES_HOST"
            ) from None

    def _default_destination(self) -> str:
        configured = os.environ.get("CLEARML_DEFAULT_OUTPUT_URI") or self._task.api.session.config.get(
            "sdk.development.default_output_uri", None
        )
        # `true` stands for the file server, which is also where a checkpoint goes when nothing is set.
        is_address = isinstance(configured, str) and configured.lower() not in ("", "true", "false")
        return configured if is_address else self._file_server()

    def _store(self, file: Path, destination: str, key: str) -> str:
        destination = destination.rstrip("/")
        if destination.startswith(("http://", "https://")):
            self._post(file, destination, key)
            return f"{destination}/{key}"
        from clearml import StorageManager

        if "://" not in destination:
            destination = f"file://{Path(destination).expanduser().absolute()}"  # The SDK does not unquote.
        url = StorageManager.upload_file(str(file), f"{destination}/{key}", wait_for_upload=True, retries=1)
        if not url:
            raise Unavailable(f"cannot write to {destination}. Check its credentials in clearml.conf")
        return str(url)

    def _post(self, file: Path, destination: str, key: str) -> None:
        """`StorageManager` would log in again with 240 retries, and repeat the upload 15 times."""
        from clearml.backend_api.utils import get_http_session_with_retry
        from clearml.utilities.requests_toolbelt import MultipartEncoder

        session = self._task.api.session
        is_file_server = f"{destination}/".startswith(f"{self._file_server()}/")
        # ClearML's file server takes uploads at its root only, and the token is for no other host.
        url = self._file_server() if is_file_server else destination
        path = f"{destination}/{key}"[len(url) :]
        headers = session.add_auth_headers({}) if is_file_server else {}
        with get_http_session_with_retry(config=session.config) as http, file.open("rb") as content:
            body = MultipartEncoder({path: (path, content, mimetypes.guess_type(key)[0])})
            try:
                reply = http.post(
                    url, data=body, headers=headers | {"Content-Type": body.content_type}, timeout=TIMEOUT
                )
            except OSError as error:
                raise Unavailable(f"cannot reach {url} ({root_cause(error)}). {_CURE}") from error
        if reply.status_code == 413:
            raise Refused(f"too large for {url} (HTTP 413)")
        if reply.status_code != 200:
            raise Unavailable(f"{url} answered an upload with HTTP {reply.status_code}. {_CURE}")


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
