"""How the job was started, and from which code."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..delivery.spawning import spawn
from ..journal.records import Origin
from ..journal.redaction import redactor, without_credentials
from ..plumbing.messages import warn_once
from . import launchers, limits

# Whatever the user's git settings are, `git apply` must be able to replay the diff, submodules included.
_APPLICABLE = (
    *("--no-ext-diff", "--no-textconv", "--no-color", "--submodule=diff"),
    *("--src-prefix=a/", "--dst-prefix=b/", "--unified=3"),
)
_CHECK = ("apply", "--check", "--reverse", "--whitespace=nowarn")  # What can be taken back would also apply.


def command_line(wrapper: Sequence[str]) -> Origin:
    is_script = bool(sys.argv) and os.path.isfile(sys.argv[0]) and "ipykernel" not in sys.argv[0]
    script, launcher = os.path.abspath(sys.argv[0]) if is_script else "", launchers.torchrun()
    return Origin(
        command=redactor.arguments(launchers.without_rank(sys.argv, launcher)),
        wrapper=redactor.arguments(wrapper),
        cwd=os.getcwd(),
        python=sys.executable,
        script=script,
        module=launchers.module_name(script),
        launcher=redactor.arguments(launcher),
    )


def with_code(origin: Origin) -> Origin:
    """Adds the state of the git checkout. Slow enough to belong on another thread."""
    directory = os.path.dirname(origin.script) or origin.cwd
    root = _git(directory, "rev-parse", "--show-toplevel").strip()
    if not root and origin.module:  # An installed module may be run from a checkout of configs.
        root = _git(origin.cwd, "rev-parse", "--show-toplevel").strip()
    if not root:
        text = _if_safe(Path(origin.script), "The script's text") if origin.script else ""
        return replace(origin, diff=text)
    branch = _git(root, "symbolic-ref", "--short", "-q", "HEAD").strip()
    remote = _git(root, "config", f"branch.{branch}.remote").strip() or "origin"
    url = _git(root, "config", f"remote.{remote}.url").strip()
    commit = _git(root, "rev-parse", "-q", "--verify", "HEAD").strip()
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
    return _git_result(directory, *arguments) or ""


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
