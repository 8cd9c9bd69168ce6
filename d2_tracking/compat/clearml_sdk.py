"""The private side of ClearML's SDK, inside a training process. Importing this does not import it."""

import ctypes
import multiprocessing
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Thread
from typing import Any

_OWNER = "CLEARML_PROC_MASTER_ID"


class _Nothing(dict[str, bool]):
    """For `auto_connect_frameworks`. False still scans the repository, and a dict's missing keys are on."""

    def get(self, key: str, default: Any = None) -> Any:
        return False


def open_task() -> Any | None:
    """Return the open task. Unlike `Task.current_task()`, this never calls `Task.init`."""
    return getattr(getattr(sys.modules.get("clearml"), "Task", None), "_Task__main_task", None)


def captures_stdout() -> bool:
    return type(sys.stdout).__module__.startswith("clearml.")


@contextmanager
def tensorboard_capture_paused() -> Iterator[None]:
    binding = sys.modules.get("clearml.binding.frameworks.tensorflow_bind")
    patch: Any = getattr(binding, "PatchSummaryToEventTransformer", None)
    task = getattr(patch, "_current_task", None)
    if task is not None:
        patch._current_task = None
    try:
        yield
    finally:
        if task is not None:
            patch._current_task = task


def give_silent_logger() -> None:
    """Have `Logger.current_logger()` return a stub in place of None, so that any rank may report."""
    from clearml import Logger
    from clearml.utilities.proxy_object import StubObject

    original = Logger.current_logger.__func__
    if original.__module__ != __name__:
        Logger.current_logger = classmethod(lambda cls: original(cls) or StubObject())


@contextmanager
def side_effects_undone() -> Iterator[None]:
    """For the main thread, around `init` on another."""
    method, leave, excepthook = multiprocessing.get_start_method(allow_none=True), sys.exit, sys.excepthook
    stream = random.getstate()
    try:
        yield
    finally:
        random.setstate(stream)  # The SDK draws the ids of its callbacks from it.
        multiprocessing.set_start_method(method, force=True)  # The SDK's thread pools pin an unset one.
        sys.exit, sys.excepthook = leave, excepthook


def attach(id: str) -> Any:
    """Open a task as if in a subprocess of its owner, where the SDK leaves its status alone."""
    os.environ[_OWNER] = f"0:{id}"
    # Should the variable be gone before it is read, these still make no second task.
    task = init(reuse_last_task_id=id, continue_last_task=0)
    if not task.output_uri and (default := _default_output_uri(task)):
        task.output_uri = default
    return task


def init(**arguments: Any) -> Any:
    """Call it off the main thread, where the SDK cannot install signal handlers."""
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
    from clearml import Task
    from clearml.binding.environ_bind import PatchOsFork

    if hooks := Task._Task__exit_hook:
        hooks.update_callback(None)  # Its exit handler waits for the server for ever.
    PatchOsFork.patch_fork(None)  # It would start threads and hook signals in each forked loader worker.
    PatchOsFork.unpatch_process_run()


def interrupt(thread: Thread) -> None:
    """End a thread inside the SDK, which repeats a failed request for ever, after any `Exception`."""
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
