"""The installed packages that a training script imports, directly or through its own modules.

The SDK's own analysis imports torch and parses every file under the checkout, data sets' folders included.
"""

import ast
import json
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

# detectron2 does not declare torch, and a script under `d2-tracking run` imports none of ours.
_ALWAYS = {"clearml", "d2_tracking", "detectron2", "torch", "torchvision"}


def requirements(script: Path, working_directory: Path) -> str:
    modules = _imported(script, [script.parent, working_directory]) - sys.stdlib_module_names | _ALWAYS
    found = {module: next(iter(metadata.distributions(name=module)), None) for module in modules}
    distributions = [distribution for distribution in found.values() if distribution]
    if unmatched := [module for module, distribution in found.items() if not distribution]:
        providers = metadata.packages_distributions()  # Slow: it reads every package's list of files.
        distributions += [metadata.distribution(n) for m in unmatched for n in providers.get(m, ()) if n]
    lines = sorted({_line(distribution) for distribution in distributions}, key=str.lower)
    return "\n".join([f"# Python {sys.version.split()[0]}", *lines, ""])


def _line(distribution: metadata.Distribution) -> str:
    # detectron2 is not on PyPI, so for many users the repository it came from is its only address.
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    if vcs := source.get("vcs_info"):
        url = re.sub(r"(?<=^https://)[^/]*@|(?<=^http://)[^/]*@", "", source["url"])
        folder = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        return f"{distribution.name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}{folder}"
    return f"{distribution.name} == {distribution.version}"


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
