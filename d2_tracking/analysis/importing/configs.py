"""Finding each attempt's config. Every process overwrites `config.yaml`, so that is only the last one's."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, cast

import yaml

from ...journal.redaction import redactor
from ..redacted_config import RedactedConfig
from .attempts import Setup
from .growing_file import to_text

CONFIG_FILE = "config.yaml"
Tree = dict[str, Any]


class _Loader(yaml.SafeLoader):
    """Reads the Python objects of a LazyConfig as `compat.configs.plain` gives them, and builds none."""


def _python_object(loader: _Loader, tag: str, node: yaml.Node) -> Any:
    kind, _, name = tag.partition(":")
    if isinstance(node, yaml.ScalarNode):
        return name or node.value
    if isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        if name.startswith("pathlib.") or name == "torch.device":
            return ":".join(map(str, items)) if name == "torch.device" else str(PurePosixPath(*items))
        if kind in ("tuple", "object/new"):  # The latter is a named tuple.
            return items
    elif name == "functools.partial" and isinstance(node, yaml.MappingNode):
        function, arguments, keywords, *_ = loader.construct_mapping(node, deep=True)["state"]
        return {"partial": function, **({"args": arguments} if arguments else {}), **keywords}
    elif kind == "object" and not any(str(key.value).startswith("_") for key, _ in node.value):
        # Most likely a dataclass, as `ShapeSpec` is on detectron2's main branch.
        with suppress(yaml.YAMLError):  # It holds itself.
            return loader.construct_mapping(cast(yaml.MappingNode, node), deep=True)
    return f"<{name.rpartition('.')[2]}>"


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _python_object)


def parse(text: str) -> Tree:
    """Return a config in JSON's types. Raise `ValueError`, without quoting it, if the text is none."""
    try:
        tree = yaml.load(text, _Loader)
        tree = json.loads(json.dumps(tree, default=str), parse_constant=lambda word: str(float(word)))
    except yaml.MarkedYAMLError as error:
        where = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"it is not valid YAML{where}") from None
    except (yaml.YAMLError, ValueError, TypeError, KeyError, RecursionError):
        raise ValueError("it is not YAML in UTF-8") from None
    if not isinstance(tree, dict) or not tree:
        raise ValueError("it has no keys")
    return tree


class Configs:
    """Reads a process's config from `config.yaml`, or from the log if a later one has overwritten that."""

    def __init__(self, directory: Path, note: Callable[[str], None]) -> None:
        self._file, self._note = directory / CONFIG_FILE, note

    def of(self, setup: Setup, last: Setup) -> RedactedConfig | None:
        """Return the config of the process with this set-up. `last` is that of the one that saved its own."""
        redactor.arguments([str(each) for each in setup.argument("opts") or ()])  # Learns its secrets.
        tree = self._saved() if setup is last else None
        if tree is None and setup.config:
            with suppress(ValueError):
                tree = parse("\n".join(setup.config.lines))
        if tree is None and setup is not last and _have_one_source(setup, last) and (saved := self._saved()):
            tree = _with_other_overrides(saved, _overrides(last), _overrides(setup))
        return None if tree is None else RedactedConfig(tree)

    def _saved(self) -> Tree | None:
        try:
            return parse(to_text(self._file.read_bytes()))
        except FileNotFoundError:
            return None
        except ValueError as error:
            self._note(f"{CONFIG_FILE} is left out: {error}.")
            return None


def _have_one_source(one: Setup, other: Setup) -> bool:
    return bool(one.source and other.source and one.source.lines == other.source.lines)


def _overrides(setup: Setup) -> dict[str, str]:
    """Return a LazyConfig's `key=value` arguments."""
    return dict(str(each).partition("=")[::2] for each in setup.argument("opts") or () if "=" in str(each))


def _with_other_overrides(tree: Tree, applied: dict[str, str], wanted: dict[str, str]) -> Tree:
    """Exchange one command line's overrides for another's. What only the first has set is unknown."""
    tree = copy.deepcopy(tree)
    for key in {**applied, **wanted}:
        if applied.get(key) != wanted.get(key):
            *parents, leaf = key.split(".")
            with suppress(AttributeError, ValueError):
                node = tree
                for parent in parents:
                    node = node.setdefault(parent, {})
                node.pop(leaf, None)
                if key in wanted:
                    node[leaf] = parse(f"value: {wanted[key] or repr('')}")["value"]
                    with suppress(TypeError, ValueError):  # For Python 1e-3 is a number, and for YAML text.
                        node[leaf] = float(node[leaf]) if node[leaf] == wanted[key] else node[leaf]
    return tree
