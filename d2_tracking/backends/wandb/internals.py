"""Every name of the SDK that is not part of its documented interface."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import wandb
from wandb.apis.public.service_api import ServiceApi
from wandb.proto import wandb_internal_pb2
from wandb.sdk import wandb_setup
from wandb.sdk.data_types.utils import val_to_json
from wandb.sdk.lib import module, wbauth

from ...journal.records import Origin

STAMP = "d2_tracking"  # Under `_wandb` in the config, which users do not see.
_SUMMARIES = {1: "min", 2: "max", 3: "mean", 5: "last", 6: "none", 7: "copy", 8: "first"}


def settings() -> Any:
    """From W&B's files and variables. `wandb.setup()` would also start wandb-core."""
    return wandb_setup.singleton().settings


def settings_from(variables: dict[str, str]) -> Any:
    """Return the settings that these environment variables alone would give."""
    found = wandb.Settings()
    found.update_from_env_vars(variables)
    return found


def find_login(host: str) -> bool:
    """Put the login in `settings`. `wandb.login` would start wandb-core, and wait for the server."""
    return wbauth.authenticate_session(host=host, source="d2_tracking", prompt=False) is not None


def access_token(run_settings: Any, seconds: float) -> str:
    return str(ServiceApi(run_settings, timeout=seconds).access_token())


def forget_core() -> None:
    """After wandb-core was killed, `teardown` fails halfway and leaves its event loop running."""
    setup = wandb_setup._singleton
    with suppress(OSError, SystemExit):
        wandb.teardown()
    wbauth.unauthenticate_session(update_settings=False)
    if setup:
        setup.asyncer.join()


@cache
def attach(run_id: str, root_dir: str, base_url: str) -> Any:
    """A run of the parent process, through its wandb-core. That tells neither its folder nor its server."""
    shared = settings()
    shared.root_dir, shared.base_url = root_dir, base_url
    find_login(base_url)
    earlier, run = wandb.run, wandb.attach(run_id)
    if earlier is None:
        module.unset_globals()  # Or a `wandb.finish()` in the rank would now end the launcher's run.
    return run


def is_finished(run: Any) -> bool:
    return bool(run._is_finished)


def intercept_log(run: Any, interceptor: Callable[..., None]) -> Callable[..., None]:
    """Returns the original. `wandb.log` is bound already, so `run.log` itself cannot be replaced."""
    original: Callable[..., None] = run._log
    run._log = interceptor
    return original


def log_interceptor(run: Any) -> object:
    return run._log


def bind(run: Any, values: dict[str, Any], iteration: int) -> dict[str, Any]:
    """Queue the values' files, and return what refers to them.

    `run.log` does the same, but names files for W&B's step, which differs when an entry is sent again.
    """
    values = run._serialize_custom_charts(dict(values))
    return {key: val_to_json(run, key, value, namespace=iteration) for key, value in values.items()}


def publish_file(run: Any, name: str) -> None:
    """For a file that is in `run.dir` already."""
    run._publish_file(name)


def stamp(run: Any, number: int) -> None:
    run._config_callback(key=("_wandb", STAMP), val=number)


def set_origin(run: Any, origin: Origin) -> None:
    """The SDK's own probe would describe the uploader."""
    program, *arguments = origin.command or [""]
    record = wandb_internal_pb2.EnvironmentRecord(
        writer_id=STAMP,
        program=origin.script or program,
        args=arguments,
        executable=origin.python,
        root=origin.root or origin.cwd,
        git={"remote_url": origin.repository, "commit": origin.commit} if origin.commit else None,
    )
    run._interface.publish_environment(record)
    run._settings.git_commit = origin.commit or None
    run._settings.git_remote_url = origin.repository or None
    run._interface.publish_run(run)


def update_config(run: Any, tree: dict[str, Any]) -> None:
    """Merge into the sections that a sweep with nested parameters has locked, which `update` passes over."""
    locked = {key: value for key, value in tree.items() if key in run.config._locked and type(value) is dict}
    run.config.update({key: tree[key] for key in tree if key not in locked}, allow_val_change=True)
    if locked:
        run.config.merge_locked(locked, user="sweep", _allow_val_change=True)


def restore(run: Any, earlier: dict[str, Any]) -> None:
    """Resuming drops most of what the config's `_wandb` part held: axes, box labels, the command."""
    metrics = earlier.get("m", [])
    for metric in metrics:  # `MetricRecord`s, by field number.
        options = metric.get("6", [])
        run.define_metric(
            metric.get("1") or metric.get("2"),
            step_metric=metrics[metric["5"] - 1].get("1") if "5" in metric else metric.get("4"),
            step_sync=1 in options,
            hidden=2 in options,
            summary=",".join(_SUMMARIES[n] for n in metric.get("7", []) if n in _SUMMARIES) or None,
        )
    for key in ("bounding_box/class_labels", "e", "code_path", STAMP):
        if key in earlier:
            run._config_callback(key=("_wandb", key), val=earlier[key])


def parse_record(data: bytes) -> Any:
    return wandb_internal_pb2.Record.FromString(data)


def paths(value: Any) -> Iterator[str]:
    """The files that a bound value refers to."""
    if isinstance(value, dict):
        if "sha256" in value and "path" in value:
            yield str(value["path"])
        for item in value.values():
            yield from paths(item)
