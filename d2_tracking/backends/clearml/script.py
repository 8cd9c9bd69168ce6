"""A task's Execution section: the code, command, packages and container with which an agent runs a clone.

The packages are the installed ones that the script imports, also through its own modules. The SDK's own
analysis imports torch and parses every file under the checkout, data sets' folders included.
"""

import ast
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from ...journal.records import Origin, Start
from ...journal.redaction import REDACTED, redactor, without_credentials
from ...util import digest
from .api import Json
from .settings import DIFF, Settings
from .task import TaskClient

# detectron2 does not declare torch, and a script under `d2-tracking run` imports none of ours.
_ALWAYS_REQUIRED = {"clearml", "d2_tracking", "detectron2", "torch", "torchvision"}
# These have no release on PyPI, where anyone may publish a package under their names.
_ON_NO_INDEX = {"d2-tracking", "detectron2"}


def set_execution(task: TaskClient, origin: Origin, start: Start) -> None:
    """Write each field unless the user has changed it, as `set_repo` does, since we last wrote it."""
    origin = _as_configured(origin, task.settings)
    # The settings are the latest attempt's, and this may be an earlier one.
    choice = start.trackers.get("clearml", {}).get("extra", {}).get(DIFF)
    if choice == "off" or not task.settings.allows(DIFF):
        origin = replace(origin, diff="")
    wanted = {"script": script_section(origin) | _python_fields(origin, task.settings)}
    wanted["script"] |= _given_paths(origin, task.settings)
    wanted["container"] = _container(task.settings)
    state, written = task.state(*wanted), dict(task.target.memory["written"] or {})
    edit: Json = {}
    for section, fields in wanted.items():
        held = state.get(section) or {}
        for field, value in fields.items():
            now, key = _checksum(held.get(field)), f"{section}.{field}"
            if now != _checksum(value):
                if written.get(key, now) != now:
                    continue
                # The server merges the fields of a script, and replaces a container whole.
                edit.setdefault(section, dict(held) if section == "container" else {})[field] = value
            written[key] = _checksum(value)
    if edit:
        task.call("tasks.edit", force=True, **edit)
    task.target.memory["written"] = written
    is_the_jobs = start.process and start.process["pid"] in (os.getppid(), os.getpid())
    if edit.get("script", {}).get("diff") and choice is None and not is_the_jobs:
        task.notify(
            "the job's uncommitted code was sent, as this process's clearml.conf allows. "
            f"The journal does not say whether the job's own had sdk.{DIFF} switched off"
        )


def correct_requirements(task: TaskClient) -> None:
    """Correct the list that `Task.init` has made, which asks an index for packages that are on none."""
    held = task.state("script.requirements").get("script", {}).get("requirements") or {}
    if isinstance(text := held.get("pip"), str):
        corrected = _without_strangers(text, task.settings.recorded_under("add:"))
        if corrected != text:
            task.call("tasks.edit", force=True, script={"requirements": held | {"pip": corrected}})


def script_section(origin: Origin) -> Json:
    if not origin.root and Path(origin.script).is_relative_to(origin.cwd):
        origin = replace(origin, module="")  # An agent gets the file alone, without its package.
    directory = _working_directory(origin)
    working_dir = os.path.relpath(directory, origin.root) if origin.root else "."
    command = _command(origin, os.path.relpath(os.path.realpath(origin.script), directory))
    if command[:1] == ["-m"] and origin.script and not origin.root:
        # After `-m`, an agent would save the script as untitled.py.
        working_dir += f":{os.path.basename(os.path.realpath(origin.script))}"
    return {
        # With no repository an agent would run the diff as if it were the script.
        "repository": origin.repository or origin.root,
        "branch": origin.branch,
        "version_num": origin.commit,
        "diff": origin.diff,
        "working_dir": working_dir,
        "entry_point": shlex.join(command),
    }


def _working_directory(origin: Origin) -> str:
    """An agent has only the checkout. Without one it has only the script, whose text is then the diff."""
    cwd = os.path.realpath(origin.cwd)
    if origin.root:
        return cwd if Path(cwd).is_relative_to(origin.root) else origin.root
    return os.path.dirname(os.path.realpath(origin.script))


def _command(origin: Origin, script: str) -> list[str]:
    """Return Python's arguments. torchrun takes `-m` after its own options as Python does."""
    program = ["-m", origin.module] if origin.module else [script] if origin.script else origin.command[:1]
    arguments = _replayable([*program[-1:], *origin.command[1:]])
    return [*_replayable(origin.launcher), *_replayable(origin.wrapper), *program[:-1], *arguments]


def _as_configured(origin: Origin, settings: Settings) -> Origin:
    """Apply what the user has said about the code, with the meaning that it has for the SDK."""
    if settings.recorded("standalone") and origin.root:
        text = Path(origin.script).read_text("utf-8", "replace") if os.path.isfile(origin.script) else ""
        text = "" if redactor.finds_secret_in(text) else text
        origin = replace(origin, root="", repository="", branch="", commit="", diff=text)
    elif repository := settings.recorded("CLEARML_VCS_REPO_URL"):
        given_root = settings.recorded("CLEARML_VCS_ROOT")
        root = os.path.realpath(os.path.join(origin.cwd, given_root or origin.root))
        branch, commit = (settings.recorded(f"CLEARML_VCS_{name}") or "" for name in ("BRANCH", "COMMIT_ID"))
        origin = replace(origin, root=root, repository=repository, branch=branch, commit=commit, diff="")
    if (diff := settings.recorded("CLEARML_VCS_DIFF")) is not None:
        origin = replace(origin, diff=diff)
    return origin


def _given_paths(origin: Origin, settings: Settings) -> Json:
    fields: Json = {}
    program = settings.recorded("CLEARML_VCS_ENTRY_POINT")
    if working_dir := settings.recorded("CLEARML_VCS_WORK_DIR"):
        fields["working_dir"] = working_dir
        if origin.root:
            script = os.path.relpath(os.path.realpath(origin.script), os.path.join(origin.root, working_dir))
            fields["entry_point"] = shlex.join(_command(origin, script))
    if program and len(program.split()) > 1:
        fields["entry_point"] = program  # It is a whole command line.
    elif program:
        fields["entry_point"] = shlex.join(_command(replace(origin, module="", script=program), program))
    return fields


def _python_fields(origin: Origin, settings: Settings) -> Json:
    fields: Json = {}
    # `sync` may run on another machine, whose packages say nothing about the job's.
    if origin.python == sys.executable:
        fields["binary"] = "python{}.{}".format(*sys.version_info)
    elif version := re.search(r"\d+\.\d+", os.path.basename(origin.python)):
        fields["binary"] = f"python{version[0]}"
    if (text := settings.recorded("requirements")) is not None:
        fields["requirements"] = {"pip": text}
    elif origin.python == sys.executable and os.path.isfile(origin.script):
        keys = ("development.detect_with_pip_freeze", "development.detect_with_conda_freeze")
        if settings.recorded("freeze") or any(map(settings.get, keys)):
            found = [each for each in metadata.distributions() if each.name]
        else:
            found = _imported_by(Path(origin.script).resolve(), Path(origin.cwd).resolve())
        added, ignored = settings.recorded_under("add:"), settings.recorded_under("ignore:")
        fields["requirements"] = {"pip": requirements(found, added, ignored)}
    return fields


def _container(settings: Settings) -> Json:
    image, _, arguments = (settings.recorded("CLEARML_DOCKER_IMAGE") or "").strip().partition(" ")
    setup = settings.recorded("CLEARML_DOCKER_BASH_SCRIPT")
    fields = {"image": image, "arguments": arguments, "setup_shell_script": setup}
    return {field: value for field, value in fields.items() if value}


def _checksum(value: object) -> str:
    """The server trims texts, and leaves out those that are empty."""
    if isinstance(value, dict):
        value = "".join(f"{key}={_checksum(item)}" for key, item in sorted(value.items()) if item)
    return digest(str(value or "").strip())


def _replayable(arguments: list[str]) -> list[str]:
    """Without secrets and the options that they belong to: an agent would pass the placeholder on."""
    kept: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if REDACTED not in argument:
            kept.append(argument)
            continue
        names_itself = re.match(r"[\w.+-]+=", argument)
        option = r"[A-Z]\w*\.[\w.]+" if names_itself else r"--?[\w.-]+|[A-Z][\w.]*|\w+\.[\w.]+"
        if re.fullmatch(option, previous) and not previous.endswith(".py") and not argument.startswith("--"):
            kept.pop()
    return kept


def _imported_by(script: Path, working_directory: Path) -> list[metadata.Distribution]:
    modules = (
        _imported(script, [script.parent, working_directory]) - sys.stdlib_module_names | _ALWAYS_REQUIRED
    )
    found = {module: _distribution(module) for module in modules}
    distributions = [distribution for distribution in found.values() if distribution]
    if unmatched := [module for module, distribution in found.items() if not distribution]:
        providers = metadata.packages_distributions()  # Slow: it reads every package's list of files.
        distributions += [metadata.distribution(n) for m in unmatched for n in providers.get(m, ()) if n]
    return distributions


def requirements(
    distributions: Sequence[metadata.Distribution], added: Mapping[str, str], ignored: Iterable[str]
) -> str:
    """Return a requirements file. `added` maps names to versions or specifiers, which may be empty."""
    # Of two with one name, Python imports the first.
    lines = {_canonical(each.name): _line(each) for each in reversed(distributions)}
    for name in ignored:
        lines.pop(_canonical(name), None)
    for name, version in added.items():
        known = None if version else _distribution(name)
        operator = "== " if version[:1].isdigit() else ""
        lines[_canonical(name)] = _line(known) if known else f"{name} {operator}{version}".strip()
    return "\n".join([f"# Python {sys.version.split()[0]}", *(lines[name] for name in sorted(lines)), ""])


def _without_strangers(text: str, added: Iterable[str]) -> str:
    """Rewrite the lines of a requirements file that pin a package which is on no index."""
    doubtful = _ON_NO_INDEX - set(map(_canonical, added))

    def corrected(pin: re.Match[str]) -> str:
        known = _distribution(pin[1]) if _canonical(pin[1]) in doubtful else None
        return _line(known) if known else pin[0]

    return re.sub(r"(?m)^([\w.-]+) *==.*$", corrected, text)


def _distribution(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _line(distribution: metadata.Distribution) -> str:
    """Name a package by its origin. A bare name and version mean whatever an index holds under them."""
    name, version = distribution.name, distribution.version
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    if (distribution.read_text("INSTALLER") or "").strip() == "conda":
        source = {}  # It names a folder of the machine that built the package.
    url = without_credentials(source.get("url", ""))
    folder = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    if vcs := source.get("vcs_info"):
        return f"{name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}{folder}"
    if url and not url.startswith("file:"):
        return f"{name} @ {url}{folder}"
    # `setup.py develop` leaves no record of its source, but keeps the metadata beside it.
    is_in_place = (
        distribution.read_text("SOURCES.txt") and Path(str(distribution.locate_file("setup.py"))).exists()
    )
    if url or is_in_place or _canonical(name) in _ON_NO_INDEX:
        why = f"was installed from {url}" if url else "is not from a package index"
        return f"# Left out: {name} {version} {why}. Give the agent an environment that has it, or its URL."
    return f"{name} == {version}"


def _imported(script: Path, roots: list[Path]) -> set[str]:
    external: set[str] = set()
    seen, waiting = {script}, [script]
    while waiting:
        file = waiting.pop()
        for level, parts in _imports(file):
            bases = list(file.parents)[level - 1 : level] if level else roots
            local = {found for base in bases for found in _files(base, parts)}
            if not local and not level and not any((base / parts[0]).is_dir() for base in bases):
                external.add(parts[0])
            waiting += local - seen
            seen |= local
    return external


def _imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)


def _files(base: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        yield from filter(Path.is_file, (base / f"{part}.py", base / part / "__init__.py"))
        base /= part
