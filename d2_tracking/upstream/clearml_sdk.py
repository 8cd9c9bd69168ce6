"""Using the private names of ClearML's SDK in a training process. This module does not import the SDK."""

import ctypes
import multiprocessing
import os
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path, PurePath
from threading import Thread
from typing import Any

from ..backends.clearml import api
from ..backends.clearml.status import PATIENCE, TIMEOUT_PROPERTY
from ..util import warn_once
from .patches import assigned, wrapped

_OWNER = "CLEARML_PROC_MASTER_ID"
_TO_OPEN = (
    "clearml:Task._Task__main_task",
    "clearml:Task._Task__exit_hook",
    "clearml:Task._Task__default_output_uri",
    "clearml:Task._report_subprocess_enabled",
    "clearml:Task._set_runtime_properties",
    "clearml.task:leave_process",
    "clearml.backend_interface.task.development.stop_signal:TaskStopSignal.enabled",
    "clearml.binding.environ_bind:PatchOsFork.patch_fork",
    "clearml.binding.environ_bind:PatchOsFork.unpatch_process_run",
    "clearml.utilities.process.exit_hooks:ExitHooks.update_callback",
)
_CHOICES = (
    "_force_requirements",
    "_ignore_requirements",
    "_force_use_pip_freeze",
    "_force_store_standalone_script",
)


class _Nothing(dict[str, bool]):
    """A value for `auto_connect_frameworks` that switches every framework off.

    With False the SDK would still scan the repository, and it takes a plain dict's missing keys for on.
    """

    def get(self, key: str, default: Any = None) -> Any:
        return False


def check_can_open() -> None:
    """Raise `MissingName` unless the SDK has all that opening and closing a task relies on."""
    api.require(*_TO_OPEN)


def _has(*names: str) -> bool:
    """Return whether the SDK has these private names, with a warning if not."""
    try:
        api.require(*names)
    except api.MissingName as error:
        warn_once(f"ClearML: {error}.")
        return False
    return True


def choices() -> dict[str, str]:
    """Return what the script has set by `Task.add_requirements` and similar calls, for the backend."""
    task_class = _task_class()
    if task_class is None or not _has(*(f"clearml:Task.{name}" for name in _CHOICES)):
        return {}
    added, ignored, freeze, standalone = (getattr(task_class, name) for name in _CHOICES)
    found = {f"add:{name}": str(version or "") for name, version in added.items()}
    found |= {f"ignore:{name}": "1" for name in ignored}
    # Until the script sets it, this is a proxy for a value of clearml.conf, which the backend reads itself.
    if type(freeze) is bool and freeze:
        found["freeze"] = "1"
    elif type(freeze) is str or issubclass(type(freeze), PurePath):
        try:
            found["requirements"] = Path(freeze).read_text("utf-8", "replace")
        except OSError as error:
            warn_once(f"ClearML gets the script's imports in place of the requirements file: {error}.")
    if standalone:
        found["standalone"] = "1"
    task_logger = getattr(open_task(), "_logger", None)
    destination = getattr(task_logger, "_default_upload_destination", None)
    if destination:
        found["image_destination"] = str(destination)
    return found


def open_task() -> Any | None:
    """Return the open task. Unlike `Task.current_task()`, this never calls `Task.init`."""
    return getattr(_task_class(), "_Task__main_task", None)


def _task_class() -> Any:
    """Return `clearml.Task`, or None if the SDK has not been imported."""
    return getattr(sys.modules.get("clearml"), "Task", None)


def captures_stdout() -> bool:
    """Return whether `Task.init` sends what is printed, also while the script has redirected `sys.stdout`."""
    return any(type(stream).__module__.startswith("clearml.") for stream in (sys.stdout, sys.__stdout__))


def tensorboard_capture_paused() -> AbstractContextManager[None]:
    """Keep a task from `Task.init` from copying what is written to TensorBoard inside the block."""
    binding = sys.modules.get("clearml.binding.frameworks.tensorflow_bind")
    if binding and _has(f"{binding.__name__}:PatchSummaryToEventTransformer._current_task"):
        patch = binding.PatchSummaryToEventTransformer
        if patch._current_task is not None:
            return assigned(patch, "_current_task", None)
    return nullcontext()


def report_saved(checkpoint: Path) -> None:
    """Show a checkpoint to the SDK's capture of `torch.save`, if `Task.init` has switched that on."""
    binding = sys.modules.get("clearml.binding.frameworks.pytorch_bind")
    if binding and open_task() and _has(f"{binding.__name__}:PatchPyTorchModelIO._save"):
        binding.PatchPyTorchModelIO._save(lambda content, file: None, None, str(checkpoint))


def give_silent_logger() -> None:
    """Have `Logger.current_logger()` return a stub in place of None, so that any rank may report."""
    if not _has("clearml.utilities.proxy_object:StubObject"):
        return
    from clearml import Logger
    from clearml.utilities.proxy_object import StubObject

    original = Logger.current_logger.__func__
    if original.__module__ != __name__:
        Logger.current_logger = classmethod(lambda cls: original(cls) or StubObject())


@contextmanager
def side_effects_undone() -> Iterator[None]:
    """Restore the process-wide state that the SDK changes while the block imports or calls it."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    exit_function = sys.exit
    excepthook = sys.excepthook
    random_state = random.getstate()
    try:
        yield
    finally:
        random.setstate(random_state)  # The SDK draws the ids of its callbacks from it.
        multiprocessing.set_start_method(start_method, force=True)  # The SDK's thread pools pin an unset one.
        sys.exit = exit_function
        sys.excepthook = excepthook


def attach(id: str) -> Any:
    """Open an existing task as a subprocess of its owner would, so that the SDK leaves its status alone."""
    os.environ[_OWNER] = f"0:{id}"
    # Should the variable be gone before it is read, these still make no second task.
    task = init(reuse_last_task_id=id, continue_last_task=0)
    if not task.output_uri:
        default = _default_output_uri(task)
        if default:
            task.output_uri = default
    return task


def init(**arguments: Any) -> Any:
    """Call `Task.init` without its automatic capture, and return the task.

    Call this off the main thread, where the SDK cannot install signal handlers.
    """
    from clearml import Task
    from clearml.backend_interface.task.development.stop_signal import TaskStopSignal

    Task.set_random_seed(None)
    Task._report_subprocess_enabled = False
    TaskStopSignal.enabled = False  # On Abort it would kill every process, the uploader too.
    try:
        task = Task.init(
            auto_connect_frameworks=_Nothing(detect_repository=False),
            auto_connect_arg_parser=False,
            auto_connect_streams=False,
            auto_resource_monitoring=False,
            **arguments,
        )
    finally:
        _unhook()
    # The reporter would make this semaphore seconds from now, and pin the start method then.
    with suppress(AttributeError):
        task._reporter._report_service._res_waiting._create()
    return task


def _unhook() -> None:
    """Switch off the SDK's exit handler, and its patches of `os.fork` and `multiprocessing`."""
    from clearml import Task
    from clearml.binding.environ_bind import PatchOsFork

    hooks = Task._Task__exit_hook
    if hooks:
        hooks.update_callback(None)  # Its exit handler waits for the server for ever.
    PatchOsFork.patch_fork(None)  # It would start threads and hook signals in each forked loader worker.
    PatchOsFork.unpatch_process_run()


def exit_prevented() -> AbstractContextManager[None]:
    """Keep the SDK from ending the process on the spot, with `os._exit`."""
    return wrapped(sys.modules["clearml.task"], "leave_process", lambda original, *arguments: None)


def ask_agent_to_wait(task: Any, seconds: float) -> None:
    """Have an agent give the job this long after an Abort, if that is more than the uploader asks for."""
    if seconds > PATIENCE[TIMEOUT_PROPERTY]:
        task._set_runtime_properties({TIMEOUT_PROPERTY: seconds})


def interrupt(thread: Thread) -> None:
    """Raise `SystemExit` in a thread that is inside the SDK, which retries after any `Exception` for ever."""
    if thread.ident and thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))


def forget_task() -> None:
    """Keep `Task.current_task()` from attaching again, with the SDK's defaults."""
    from clearml import Task

    os.environ.pop(_OWNER, None)
    Task._Task__main_task = None
    _unhook()


def _default_output_uri(task: Any) -> str:
    """Return the output URI that `Task.init` gives a task which it has created."""
    project = task.get_project_object()
    return str(getattr(project, "default_output_destination", "") or task._Task__default_output_uri or "")
