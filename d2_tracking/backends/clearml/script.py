"""Writes a task's Execution section: the code, command, packages and container for running a clone.

The packages are the installed ones that the script imports, also through its own modules. We find them
ourselves, since the SDK's analysis imports torch and parses every file under the checkout, data sets' folders
included.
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
_FREEZE_SETTINGS = ("development.detect_with_pip_freeze", "development.detect_with_conda_freeze")

_OPTION = re.compile(r"--?[\w.-]+|[A-Z][\w.]*|\w+\.[\w.]+")  # A flag, or a config key of either kind.
_YACS_KEY = re.compile(r"[A-Z]\w*\.[\w.]+")
_KEY_AND_VALUE = re.compile(r"[\w.+-]+=")


def set_execution(task: TaskClient, origin: Origin, start: Start) -> None:
    """Write an attempt's origin to the task's Execution section. `start` begins that attempt's segment."""
    settings = task.settings
    origin = _as_configured(origin, settings)
    # The settings are the latest attempt's, and this may be an earlier one.
    diff_choice = start.trackers.get("clearml", {}).get("extra", {}).get(DIFF)
    if diff_choice == "off" or not settings.allows(DIFF):
        origin = replace(origin, diff="")
    script = script_section(origin) | _python_fields(origin, settings) | _given_paths(origin, settings)
    edit = _write_fields(task, {"script": script, "container": _container(settings)})

    has_sent_diff = edit.get("script", {}).get("diff")
    # The job's own uploader has read the same clearml.conf as the job.
    is_jobs_uploader = start.process and start.process["pid"] in (os.getppid(), os.getpid())
    if has_sent_diff and diff_choice is None and not is_jobs_uploader:
        task.notify(
            "the job's uncommitted code was sent, as this process's clearml.conf allows. "
            f"The journal does not say whether the job's own had sdk.{DIFF} switched off"
        )


def _write_fields(task: TaskClient, sections: dict[str, Json]) -> Json:
    """Write the fields that differ from the task's, and return the edit that was sent.

    A field is left alone if the user has changed it, as `set_repo` does, since we last wrote it.
    """
    state = task.state(*sections)
    written = dict(task.target.memory["written"] or {})
    edit: Json = {}
    for section, fields in sections.items():
        stored = state.get(section) or {}
        changes = {}
        for field, value in fields.items():
            key = f"{section}.{field}"
            stored_checksum = _checksum(stored.get(field))
            if stored_checksum != _checksum(value):
                if key in written and written[key] != stored_checksum:  # The user has changed it.
                    continue
                changes[field] = value
            written[key] = _checksum(value)
        if changes:
            # The server merges the fields of a script, and replaces a container whole.
            edit[section] = stored | changes if section == "container" else changes
    if edit:
        task.call("tasks.edit", force=True, **edit)
    task.target.memory["written"] = written
    return edit


def _checksum(value: object) -> str:
    """Return a checksum of a field as the server stores it: with texts trimmed, and empty ones left out."""
    if isinstance(value, dict):
        value = "".join(f"{key}={_checksum(item)}" for key, item in sorted(value.items()) if item)
    return digest(str(value or "").strip())


def correct_requirements(task: TaskClient) -> None:
    """Correct the packages that the user's `Task.init` has recorded.

    It pins d2_tracking and detectron2 by version, so an agent would fetch whatever an index has by that name.
    """
    stored = task.state("script.requirements").get("script", {}).get("requirements") or {}
    text = stored.get("pip")
    if not isinstance(text, str):
        return
    corrected = _with_safe_pins(text, task.settings.recorded_under("add:"))
    if corrected != text:
        task.call("tasks.edit", force=True, script={"requirements": stored | {"pip": corrected}})


def script_section(origin: Origin) -> Json:
    """Return the fields of a task's `script` that say which code to run, and with which command."""
    if not origin.root and Path(origin.script).is_relative_to(origin.cwd):
        origin = replace(origin, module="")  # An agent gets the file alone, without its package.
    script = os.path.realpath(origin.script)
    if origin.root:
        # An agent has only the checkout, so it cannot run in a directory outside that.
        directory = os.path.realpath(origin.cwd)
        if not Path(directory).is_relative_to(origin.root):
            directory = origin.root
        working_dir = os.path.relpath(directory, origin.root)
    else:
        # An agent has only the script, whose text is the diff.
        directory = os.path.dirname(script)
        working_dir = "."
    command = _command(origin, os.path.relpath(script, directory))
    if command[:1] == ["-m"] and origin.script and not origin.root:
        # After `-m`, an agent would save the script as untitled.py unless its name is given here.
        working_dir += f":{os.path.basename(script)}"
    return {
        # With no repository an agent would run the diff as if it were the script.
        "repository": origin.repository or origin.root,
        "branch": origin.branch,
        "version_num": origin.commit,
        "diff": origin.diff,
        "working_dir": working_dir,
        "entry_point": shlex.join(command),
    }


def _command(origin: Origin, script: str) -> list[str]:
    """Return the arguments with which Python repeats the job. `script` is the path to give for its script."""
    command = [*_without_secrets(origin.launcher), *_without_secrets(origin.wrapper)]
    if origin.module:
        command.append("-m")  # torchrun takes `-m` after its own options, as Python does.
        program = [origin.module]
    elif origin.script:
        program = [script]
    else:
        program = origin.command[:1]
    return command + _without_secrets(program + origin.command[1:])


def _without_secrets(arguments: list[str]) -> list[str]:
    """Drop the redacted arguments and their options, since an agent would pass the placeholder on."""
    kept: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if REDACTED not in argument:
            kept.append(argument)
        elif _is_value_of(previous, argument):
            kept.pop()
    return kept


def _is_value_of(option: str, argument: str) -> bool:
    """Return whether an argument is the value of the one before it, as in `--token X`."""
    if argument.startswith("--") or option.endswith(".py"):
        return False
    if _KEY_AND_VALUE.match(argument):  # `key=X` stands alone, unless it follows a yacs key.
        return bool(_YACS_KEY.fullmatch(option))
    return bool(_OPTION.fullmatch(option))


def _as_configured(origin: Origin, settings: Settings) -> Origin:
    """Apply `Task.force_store_standalone_script` and the `CLEARML_VCS_` variables, as the SDK would."""
    repository = settings.recorded("CLEARML_VCS_REPO_URL")
    if settings.recorded("standalone") and origin.root:
        origin = replace(origin, root="", repository="", branch="", commit="", diff=_text_of(origin.script))
    elif repository:
        root = settings.recorded("CLEARML_VCS_ROOT") or origin.root
        origin = replace(
            origin,
            root=os.path.realpath(os.path.join(origin.cwd, root)),
            repository=repository,
            branch=settings.recorded("CLEARML_VCS_BRANCH") or "",
            commit=settings.recorded("CLEARML_VCS_COMMIT_ID") or "",
            diff="",
        )
    diff = settings.recorded("CLEARML_VCS_DIFF")
    if diff is not None:
        origin = replace(origin, diff=diff)
    return origin


def _text_of(script: str) -> str:
    """Return a script's text, or "" if the file is missing or holds a secret."""
    if not os.path.isfile(script):
        return ""
    text = Path(script).read_text("utf-8", "replace")
    return "" if redactor.finds_secret_in(text) else text


def _given_paths(origin: Origin, settings: Settings) -> Json:
    """Return the fields that `CLEARML_VCS_WORK_DIR` and `CLEARML_VCS_ENTRY_POINT` override."""
    fields: Json = {}
    working_dir = settings.recorded("CLEARML_VCS_WORK_DIR")
    if working_dir:
        fields["working_dir"] = working_dir
        if origin.root:
            script = os.path.relpath(os.path.realpath(origin.script), os.path.join(origin.root, working_dir))
            fields["entry_point"] = shlex.join(_command(origin, script))
    program = settings.recorded("CLEARML_VCS_ENTRY_POINT")
    if program and len(program.split()) > 1:
        fields["entry_point"] = program  # It is a whole command line.
    elif program:
        origin = replace(origin, module="", script=program)
        fields["entry_point"] = shlex.join(_command(origin, program))
    return fields


def _container(settings: Settings) -> Json:
    """Return the fields of a task's `container` that the job's `CLEARML_DOCKER_` variables give."""
    image, _, arguments = (settings.recorded("CLEARML_DOCKER_IMAGE") or "").strip().partition(" ")
    setup = settings.recorded("CLEARML_DOCKER_BASH_SCRIPT")
    fields = {"image": image, "arguments": arguments, "setup_shell_script": setup}
    return {field: value for field, value in fields.items() if value}


def _python_fields(origin: Origin, settings: Settings) -> Json:
    """Return the job's Python version and packages, as far as this process can know them."""
    fields: Json = {}
    # `sync` may run on another machine, whose packages say nothing about the job's.
    is_same_python = origin.python == sys.executable
    version_in_name = re.search(r"\d+\.\d+", os.path.basename(origin.python))
    if is_same_python:
        fields["binary"] = "python{}.{}".format(*sys.version_info)
    elif version_in_name:
        fields["binary"] = f"python{version_in_name[0]}"

    given = settings.recorded("requirements")
    if given is not None:
        fields["requirements"] = {"pip": given}
    elif is_same_python and os.path.isfile(origin.script):
        if settings.recorded("freeze") or any(map(settings.get, _FREEZE_SETTINGS)):
            distributions = [each for each in metadata.distributions() if each.name]
        else:
            distributions = _needed_by(Path(origin.script).resolve(), Path(origin.cwd).resolve())
        added = settings.recorded_under("add:")
        ignored = settings.recorded_under("ignore:")
        fields["requirements"] = {"pip": requirements(distributions, added, ignored)}
    return fields


def requirements(
    distributions: Sequence[metadata.Distribution], added: Mapping[str, str], ignored: Iterable[str]
) -> str:
    """Return a requirements file. `added` maps names to versions or specifiers, which may be empty."""
    # Of two distributions with one name, Python imports the first.
    lines = {_canonical(each.name): _requirement(each) for each in reversed(distributions)}
    for name in ignored:
        lines.pop(_canonical(name), None)
    for name, version in added.items():
        lines[_canonical(name)] = _added_requirement(name, version)
    heading = f"# Python {sys.version.split()[0]}"
    return "\n".join([heading, *(lines[name] for name in sorted(lines)), ""])


def _added_requirement(name: str, version: str) -> str:
    """Return the line for a call of `Task.add_requirements`. Without a version, the installed one counts."""
    installed = _distribution(name)
    if installed and not version:
        return _requirement(installed)
    if version[:1].isdigit():
        version = f"== {version}"
    return f"{name} {version}".strip()


def _with_safe_pins(text: str, added: Iterable[str]) -> str:
    """Rewrite the lines of a requirements file that pin a package of `_ON_NO_INDEX`, unless it is `added`."""
    unsafe = _ON_NO_INDEX - set(map(_canonical, added))

    def corrected(pin: re.Match[str]) -> str:
        if _canonical(pin[1]) in unsafe:
            installed = _distribution(pin[1])
            if installed:
                return _requirement(installed)
        return pin[0]

    return re.sub(r"(?m)^([\w.-]+) *==.*$", corrected, text)


def _distribution(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _requirement(distribution: metadata.Distribution) -> str:
    """Return the line that installs a package from where it came, or a comment if an agent cannot do that.

    A bare name and version would mean whatever an index holds under them.
    """
    name = distribution.name
    version = distribution.version
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    if (distribution.read_text("INSTALLER") or "").strip() == "conda":
        source = {}  # It names a folder of the machine that built the package.
    url = without_credentials(source.get("url", ""))
    fragment = ""
    if "subdirectory" in source:
        fragment = f"#subdirectory={source['subdirectory']}"
    vcs = source.get("vcs_info")
    if vcs:
        return f"{name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}{fragment}"
    if url and not url.startswith("file:"):
        return f"{name} @ {url}{fragment}"
    if url:
        why = f"was installed from {url}"
    elif _is_develop_install(distribution) or _canonical(name) in _ON_NO_INDEX:
        why = "is not from a package index"
    else:
        return f"{name} == {version}"
    return f"# Left out: {name} {version} {why}. Give the agent an environment that has it, or its URL."


def _is_develop_install(distribution: metadata.Distribution) -> bool:
    """Recognise `setup.py develop`, which records no source, but keeps the metadata beside `setup.py`."""
    if not distribution.read_text("SOURCES.txt"):
        return False
    return Path(str(distribution.locate_file("setup.py"))).exists()


def _needed_by(script: Path, working_directory: Path) -> list[metadata.Distribution]:
    """Return the installed distributions that a script imports, and those of `_ALWAYS_REQUIRED`."""
    imported = _external_modules(script, [script.parent, working_directory])
    distributions = []
    unmatched = []  # Modules whose distribution has another name, as `yaml` and PyYAML.
    for module in (imported - sys.stdlib_module_names) | _ALWAYS_REQUIRED:
        distribution = _distribution(module)
        if distribution:
            distributions.append(distribution)
        else:
            unmatched.append(module)
    if unmatched:
        providers = metadata.packages_distributions()  # Slow: it reads every package's list of files.
        for module in unmatched:
            distributions += [metadata.distribution(name) for name in providers.get(module, ()) if name]
    return distributions


def _external_modules(script: Path, roots: list[Path]) -> set[str]:
    """Return the top-level modules outside `roots` that a script imports, also through modules in `roots`."""
    external = set()
    seen = {script}
    waiting = [script]
    while waiting:
        file = waiting.pop()
        for level, parts in _imports(file):
            bases = roots
            if level:  # A relative import. One that leads above the file system's root has no base.
                bases = list(file.parents)[level - 1 : level]
            local_files: set[Path] = set()
            for base in bases:
                local_files.update(_module_files(base, parts))
            is_local = level or local_files or any((base / parts[0]).is_dir() for base in bases)
            if not is_local:
                external.add(parts[0])
            waiting += local_files - seen
            seen |= local_files
    return external


def _imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each name that a file imports, as its number of leading dots and its parts."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield 0, alias.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            for alias in node.names:
                yield node.level, [*package, alias.name]


def _module_files(base: Path, parts: list[str]) -> Iterator[Path]:
    """Yield the files under `base` that importing a dotted name would run."""
    for part in parts:
        yield from filter(Path.is_file, (base / f"{part}.py", base / part / "__init__.py"))
        base /= part
