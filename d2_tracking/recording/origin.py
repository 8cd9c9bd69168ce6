"""How the job was started, and from which code."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..delivery.spawning import spawn
from ..journal.records import Origin
from ..journal.redaction import Redactor, without_credentials
from ..plumbing.messages import warn_once
from . import launchers, limits

# Whatever the user's git settings are, `git apply` must be able to replay the diff, submodules included.
_APPLICABLE = (
    *("--no-ext-diff", "--no-textconv", "--no-color", "--submodule=diff"),
    *("--src-prefix=a/", "--dst-prefix=b/", "--unified=3"),
)


def command_line(wrapper: Sequence[str], redactor: Redactor) -> Origin:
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


def with_code(origin: Origin, redactor: Redactor) -> Origin:
    """Adds the state of the git checkout. Slow enough to belong on another thread."""
    directory = os.path.dirname(origin.script) or origin.cwd
    root = _git(directory, "rev-parse", "--show-toplevel").strip()
    if not root and origin.module:  # An installed module may be run from a checkout of configs.
        root = _git(origin.cwd, "rev-parse", "--show-toplevel").strip()
    if not root:
        source = Path(origin.script).read_text("utf-8", "replace") if origin.script else ""
        return replace(origin, diff=_if_safe(source, "The script's text", redactor))
    branch = _git(root, "symbolic-ref", "--short", "-q", "HEAD").strip()
    remote = _git(root, "config", f"branch.{branch}.remote").strip() or "origin"
    url = _git(root, "config", f"remote.{remote}.url").strip()
    redactor.text(url)  # Learns its password, if it has one.
    return replace(
        origin,
        root=root,
        repository=without_credentials(url),
        branch=branch,
        commit=_git(root, "rev-parse", "-q", "--verify", "HEAD").strip(),
        diff=_if_safe(_git(root, "diff", *_APPLICABLE, "HEAD"), "The git diff", redactor),
    )


def _if_safe(code: str, what: str, redactor: Redactor) -> str:
    """Code with a secret blanked out would no longer be what ran, so it is left out whole."""
    if len(code) > limits.DIFF_BYTES:
        warn_once(f"{what} is not recorded: it is longer than {limits.DIFF_BYTES} characters.")
        return ""
    if redactor.finds_secret_in(code):
        warn_once(f"{what} is not recorded: it holds a secret. Keep secrets in environment variables.")
        return ""
    return code


def _git(directory: str, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", directory, *arguments]
    with suppress(OSError, subprocess.TimeoutExpired), spawn(command, stdout=subprocess.PIPE) as git:
        try:
            output = git.communicate(timeout=10)[0]
        finally:
            git.kill()
        return output.decode("utf-8", "replace") if git.returncode == 0 else ""
    return ""
