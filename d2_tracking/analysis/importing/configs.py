"""Reading a config that detectron2 has saved or logged, without building any object in it."""

import json
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any, cast

import yaml

from ..redacted_config import RedactedConfig


class _Loader(yaml.SafeLoader):
    """Reads the Python objects of a LazyConfig as `compat.configs.plain` gives them, and builds none."""


def _python_object(loader: _Loader, tag: str, node: yaml.Node) -> Any:
    kind, _, name = tag.partition(":")
    if isinstance(node, yaml.ScalarNode):
        return name or node.value
    if isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        if name.startswith("pathlib."):
            return str(PurePosixPath(*items))
        if name == "torch.device":
            return ":".join(map(str, items))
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


def parse(text: str) -> dict[str, Any]:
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


@lru_cache(maxsize=256)
def config_in(text: str) -> RedactedConfig:
    """Parse a config, whose secrets are hidden in every text from then on."""
    return RedactedConfig(parse(text))
