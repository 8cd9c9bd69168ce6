"""How the job was started, with which launcher, and from which code."""

import importlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ..delivery.supervisor import spawn
from ..journal.records import Origin
from ..journal.redaction import redactor, without_credentials
from ..util import warn_once
from . import limits

# Whatever the user's git settings are, `git apply` must be able to replay the diff, submodules included.
_APPLICABLE = (
    *("--no-ext-diff", "--no-textconv", "--no-color", "--submodule=diff"),
    *("--src-prefix=a/", "--dst-prefix=b/", "--unified=3"),
)
_CHECK = ("apply", "--check", "--reverse", "--whitespace=nowarn")  # What can be taken back would also apply.

_TORCHRUN, _OLD_LAUNCHER = "torch.distributed.run", "torch.distributed.launch"
# They say what kind of thing the program is, which the rest of a recorded command says for itself.
_ABOUT_THE_PROGRAM = ("-m", "--module", "--no-python", "--no_python")


def command_line(wrapper: Sequence[str]) -> Origin:
    is_script = bool(sys.argv) and os.path.isfile(sys.argv[0]) and "ipykernel" not in sys.argv[0]
    script, launcher = os.path.abspath(sys.argv[0]) if is_script else "", _torchrun_arguments()
    return Origin(
        command=redactor.arguments(_without_rank(sys.argv, launcher)),
        wrapper=redactor.arguments(wrapper),
        cwd=os.getcwd(),
        python=sys.executable,
        script=script,
        module=_module_name(script),
        launcher=redactor.arguments(launcher),
    )


def with_code(origin: Origin) -> Origin:
    """Adds the state of the git checkout. Slow enough to belong on another thread."""
    directory = os.path.dirname(origin.script) or origin.cwd
    root = _git(directory, "rev-parse", "--show-toplevel")
    if not root and origin.module:  # An installed module may be run from a checkout of configs.
        root = _git(origin.cwd, "rev-parse", "--show-toplevel")
    if not root:
        text = _if_safe(Path(origin.script), "The script's text") if origin.script else ""
        return replace(origin, diff=text)
    branch = _git(root, "symbolic-ref", "--short", "-q", "HEAD")
    remote = _git(root, "config", f"branch.{branch}.remote") or "origin"
    url = _git(root, "config", f"remote.{remote}.url")
    commit = _git(root, "rev-parse", "-q", "--verify", "HEAD")
    redactor.text(url)  # Learns its password, if it has one.
    return replace(
        origin,
        root=root,
        repository=without_credentials(url),
        branch=branch,
        commit=commit,
        diff=_diff(root) if commit else "",
    )


def _diff(root: str) -> str:
    """Return the uncommitted changes, or nothing, with a warning, unless they would apply to the commit."""
    with tempfile.NamedTemporaryFile(prefix="d2_tracking-") as file:
        if _git_result(root, "diff", *_APPLICABLE, "HEAD", stdout=file.fileno()) is None:
            warn_once("The git diff is not recorded: `git diff` failed, or took too long.")
            return ""
        diff = _if_safe(Path(file.name), "The git diff")
        if diff and _git_result(root, *_CHECK, file.name) is None:
            warn_once("The git diff is not recorded: it would not apply, as when a binary file has changed.")
            return ""
        return diff


def _if_safe(file: Path, what: str) -> str:
    """Return a file's code, whole or not at all. With a secret blanked out, it would not be what ran."""
    if file.stat().st_size > limits.DIFF_BYTES:
        warn_once(f"{what} is not recorded: it is longer than {limits.DIFF_BYTES} bytes.")
        return ""
    try:
        code = file.read_bytes().decode()
    except UnicodeDecodeError:
        warn_once(f"{what} is not recorded: it is not UTF-8.")
        return ""
    if redactor.finds_secret_in(code):
        warn_once(f"{what} is not recorded: it holds a secret. Keep secrets in environment variables.")
        return ""
    return code


def _git(directory: str, *arguments: str) -> str:
    return (_git_result(directory, *arguments) or "").strip()


def _git_result(directory: str, *arguments: str, stdout: int = subprocess.PIPE) -> str | None:
    """Return what git prints, or None if it fails."""
    command = ["git", "--no-optional-locks", "-C", directory, *arguments]
    with suppress(OSError, subprocess.TimeoutExpired), spawn(command, stdout) as git:
        try:
            output = git.communicate(timeout=10)[0] or b""
        finally:
            git.kill()
        return output.decode("utf-8", "replace") if git.returncode == 0 else None
    return None


def _module_name(script: str) -> str:
    """Return the name under which `python -m` has run this file, or "" if it was run by its path."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    if spec and spec.origin and os.path.abspath(spec.origin) == script:
        return str(spec.name).removesuffix(".__main__")
    # A spawned rank does not import a package's `__main__` again, but it has the launcher's search path.
    package = Path(script).parent
    if Path(script).name == "__main__.py" and str(package) not in sys.path:
        for entry in filter(package.is_relative_to, map(os.path.abspath, sys.path)):
            return ".".join(package.relative_to(entry).parts)
    return ""


def _torchrun_arguments() -> list[str]:
    """Return Python's arguments for the torchrun that has started this process, up to the program."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(psutil.Error):
            for parent in psutil.Process().parents():
                if found := _torchrun_in(parent.cmdline()):
                    return found
    return []


def _without_rank(command: list[str], launcher: list[str]) -> list[str]:
    """Remove the argument that torch's old launcher adds for each rank, and would add again."""
    is_added = _OLD_LAUNCHER in launcher and re.fullmatch(r"--local[-_]rank=\d+", "".join(command[1:2]))
    return [command[0], *command[2:]] if is_added else command


def _torchrun_in(command: list[str]) -> list[str]:
    for place, word in enumerate(command):
        module = _TORCHRUN if os.path.basename(word) == "torchrun" else word
        # A shell or srun that was given the same words is not the launcher.
        if module in (_TORCHRUN, _OLD_LAUNCHER) and "python" in os.path.basename(command[0]):
            arguments = command[place + 1 :]
            of_program = importlib.import_module(module).parse_args(arguments).training_script_args
            options = arguments[: -len(of_program) - 1]
            return ["-m", module, *(option for option in options if option not in _ABOUT_THE_PROGRAM)]
    return []
