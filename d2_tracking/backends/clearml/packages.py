"""A task's requirements: the installed packages that its script imports, also through its own modules.

The SDK's own analysis imports torch and parses every file under the checkout, data sets' folders included.
"""

import ast
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from ...journal.redaction import without_credentials

# detectron2 does not declare torch, and a script under `d2-tracking run` imports none of ours.
_ALWAYS = {"clearml", "d2_tracking", "detectron2", "torch", "torchvision"}
# These have no release on PyPI, where anyone may publish a package under their names.
_ON_NO_INDEX = {"d2-tracking", "detectron2"}


def installed() -> list[metadata.Distribution]:
    return [distribution for distribution in metadata.distributions() if distribution.name]


def imported_by(script: Path, working_directory: Path) -> list[metadata.Distribution]:
    modules = _imported(script, [script.parent, working_directory]) - sys.stdlib_module_names | _ALWAYS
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


def without_strangers(text: str, added: Iterable[str]) -> str:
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
