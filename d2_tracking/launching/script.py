"""`d2-tracking run`: `track` around a script that knows nothing of it."""

import builtins
import os
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from typing import Any

from ..compat.installation import needing_detectron2


def prepare(
    command: Sequence[str], flags: Sequence[str], coco: Sequence[Sequence[str]], **arguments: Any
) -> Callable[[], None]:
    """Checks everything first, to tell a wrong call from a failing script. Call the result to run it."""
    script = os.path.abspath(command[0])
    if not os.path.isfile(script):
        raise FileNotFoundError(
            f"There is no script {command[0]}. Give the path of a Python file, without `python`."
        )
    # As Python does, and before detectron2 is imported: the script's repository may bring its own.
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    sys.argv = list(command)
    with needing_detectron2("d2-tracking run"):
        from ..detection.coco import register_everywhere
        from .session import tracking
        from .track import make_request

    request = replace(make_request(**arguments), wrapper=("-m", "d2_tracking", "run", *flags))
    register_everywhere([(name, annotations, images) for name, annotations, images in coco])

    def run() -> None:
        with tracking(request):
            _run_as_main(script)

    return run


def _run_as_main(script: str) -> None:
    """Unlike `runpy`, this leaves the module in place for exit handlers, and `sys.argv[0]` as typed."""
    loader = SourceFileLoader("__main__", script)
    code = loader.source_to_code(loader.get_data(script), script)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=script, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(code, vars(main))
