"""Finds out how the job was started: its command line, its launcher, and its git commit and diff."""

import importlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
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
_DIFF_OPTIONS = (
    *("--no-ext-diff", "--no-textconv", "--no-color", "--submodule=diff"),
    *("--src-prefix=a/", "--dst-prefix=b/", "--unified=3"),
)
# A diff that can be reversed in the working tree would also apply to the commit.
_CHECK_DIFF = ("apply", "--check", "--reverse", "--whitespace=nowarn")

_TORCHRUN = "torch.distributed.run"
_OLD_LAUNCHER = "torch.distributed.launch"
# torchrun's flags for a program that is a module or an executable. They are not recorded with the launcher,
# since the rest of the recorded command says how to run the program.
_PROGRAM_FLAGS = ("-m", "--module", "--no-python", "--no_python")


class _NotRecordable(Exception):
    """The code cannot be recorded. The message is the reason, as a clause for the user."""


def command_line(wrapper: Sequence[str]) -> Origin:
    """Return how this process was started, with secrets hidden.

    `wrapper` holds Python's arguments before the script, such as `-m d2_tracking run`.
    """
    script = ""  # A notebook has none.
    if sys.argv and os.path.isfile(sys.argv[0]) and "ipykernel" not in sys.argv[0]:
        script = os.path.abspath(sys.argv[0])
    launcher = _torchrun_arguments()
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
    """Return an origin with the state of the git checkout added, or outside git with the script's text.

    It runs git several times, so keep it off the training thread.
    """
    directory = os.path.dirname(origin.script) or origin.cwd
    root = _git(directory, "rev-parse", "--show-toplevel")
    if not root and origin.module:  # An installed module may be run from a checkout of configs.
        root = _git(origin.cwd, "rev-parse", "--show-toplevel")
    if not root:
        if not origin.script:
            return origin
        return _with_text(origin, "The script's text", lambda: _recordable_code(Path(origin.script)))
    branch = _git(root, "symbolic-ref", "--short", "-q", "HEAD")
    remote = _git(root, "config", f"branch.{branch}.remote") or "origin"
    url = _git(root, "config", f"remote.{remote}.url")
    commit = _git(root, "rev-parse", "-q", "--verify", "HEAD")
    redactor.text(url)  # Teaches the redactor the URL's password, if it has one.
    origin = replace(origin, root=root, repository=without_credentials(url), branch=branch, commit=commit)
    script = os.path.realpath(origin.script)
    if origin.script and Path(script).is_relative_to(root) and not _git(root, "ls-files", "--", script):
        origin = replace(origin, omission="The script is not recorded: git does not track it.")
    if not commit:
        return origin
    return _with_text(origin, "The git diff", lambda: _diff(root))


def _with_text(origin: Origin, what: str, read: Callable[[], str]) -> Origin:
    """Return an origin with a diff or a script's text. If that is refused, warn and note it in its place."""
    try:
        return replace(origin, diff=read())
    except _NotRecordable as reason:
        omission = f"{what} is not recorded: {reason}."
        warn_once(omission)
        return replace(origin, omission=f"{omission} {origin.omission}".strip())


def _diff(root: str) -> str:
    """Return the uncommitted changes. Raise `_NotRecordable` if they are unfit or would not apply."""
    with tempfile.NamedTemporaryFile(prefix="d2_tracking-") as file:
        if _git_result(root, "diff", *_DIFF_OPTIONS, "HEAD", stdout=file.fileno()) is None:
            raise _NotRecordable("`git diff` failed, or took too long")
        diff = _recordable_code(Path(file.name))
        if diff and _git_result(root, *_CHECK_DIFF, file.name) is None:
            raise _NotRecordable("it would not apply, as when a binary file has changed")
        return diff


def _recordable_code(file: Path) -> str:
    """Return a script or a diff. Raise `_NotRecordable` if it is too long, not UTF-8, or has a secret.

    Code is recorded whole or not at all: with a secret blanked out, it would not be what ran.
    """
    if file.stat().st_size > limits.DIFF_BYTES:
        raise _NotRecordable(f"it is longer than {limits.DIFF_BYTES} bytes")
    try:
        code = file.read_bytes().decode()
    except UnicodeDecodeError:
        raise _NotRecordable("it is not UTF-8") from None
    if redactor.finds_secret_in(code):
        raise _NotRecordable("it holds a secret. Keep secrets in environment variables")
    return code


def _git(directory: str, *arguments: str) -> str:
    """Return what git prints, stripped, or "" if it fails."""
    return (_git_result(directory, *arguments) or "").strip()


def _git_result(directory: str, *arguments: str, stdout: int = subprocess.PIPE) -> str | None:
    """Return what git prints, or None if it fails."""
    command = ["git", "--no-optional-locks", "-C", directory, *arguments]
    with suppress(OSError, subprocess.TimeoutExpired), spawn(command, stdout) as git:
        try:
            output = git.communicate(timeout=10)[0] or b""
        finally:
            git.kill()
        if git.returncode == 0:
            return output.decode("utf-8", "replace")
    return None


def _module_name(script: str) -> str:
    """Return the name under which `python -m` has run this file, or "" if it was run by its path."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    if spec and spec.origin and os.path.abspath(spec.origin) == script:
        return str(spec.name).removesuffix(".__main__")
    # A spawned rank does not import a package's `__main__` again, but it has the launcher's search path.
    package = Path(script).parent
    if Path(script).name == "__main__.py" and str(package) not in sys.path:
        for entry in map(os.path.abspath, sys.path):
            if package.is_relative_to(entry):
                return ".".join(package.relative_to(entry).parts)
    return ""


def _torchrun_arguments() -> list[str]:
    """Return Python's arguments that would run this process's torchrun again, or [] if it has none.

    They end before the program that torchrun starts.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(psutil.Error):
            for parent in psutil.Process().parents():
                arguments = _torchrun_in(parent.cmdline())
                if arguments:
                    return arguments
    return []


def _without_rank(command: list[str], launcher: list[str]) -> list[str]:
    """Remove the argument that torch's old launcher adds for each rank, and would add again."""
    if _OLD_LAUNCHER in launcher and len(command) > 1 and re.fullmatch(r"--local[-_]rank=\d+", command[1]):
        return [command[0], *command[2:]]
    return command


def _torchrun_in(command: list[str]) -> list[str]:
    """Return `-m`, the launcher's module and its options, or [] if a command line is not the launcher's."""
    for place, word in enumerate(command):
        module = _TORCHRUN if os.path.basename(word) == "torchrun" else word
        # A shell or srun that was given the same words is not the launcher.
        if module in (_TORCHRUN, _OLD_LAUNCHER) and "python" in os.path.basename(command[0]):
            arguments = command[place + 1 :]
            script_arguments = importlib.import_module(module).parse_args(arguments).training_script_args
            options = arguments[: -len(script_arguments) - 1]
            return ["-m", module, *(option for option in options if option not in _PROGRAM_FLAGS)]
    return []
