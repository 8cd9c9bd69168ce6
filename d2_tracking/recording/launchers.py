"""What stood before the script on Python's command line: `-m`, and torchrun with its options."""

import importlib
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_TORCHRUN, _OLD_LAUNCHER = "torch.distributed.run", "torch.distributed.launch"
# They say what kind of thing the program is, which the rest of a recorded command says for itself.
_ABOUT_THE_PROGRAM = ("-m", "--module", "--no-python", "--no_python")


def module_name(script: str) -> str:
    """Return the name under which `python -m` has run this file, or "" if it was run by its path."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    if spec and spec.origin and os.path.abspath(spec.origin) == script:
        return str(spec.name).removesuffix(".__main__")
    # A spawned rank does not import a package's `__main__` again, but it has the launcher's search path.
    package = Path(script).parent
    if Path(script).name == "__main__.py" and str(package) not in sys.path:
        for entry in filter(package.is_relative_to, map(os.path.abspath, sys.path)):
            return ".".join(package.relative_to(entry).parts)
    return ""


def torchrun() -> list[str]:
    """Return Python's arguments for the torchrun that has started this process, up to the program."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(psutil.Error):
            for parent in psutil.Process().parents():
                if found := _torchrun_in(parent.cmdline()):
                    return found
    return []


def without_rank(command: list[str], launcher: list[str]) -> list[str]:
    """Remove the argument that torch's old launcher adds for each rank, and would add again."""
    is_added = _OLD_LAUNCHER in launcher and re.fullmatch(r"--local[-_]rank=\d+", "".join(command[1:2]))
    return [command[0], *command[2:]] if is_added else command


def _torchrun_in(command: list[str]) -> list[str]:
    for place, word in enumerate(command):
        module = _TORCHRUN if os.path.basename(word) == "torchrun" else word
        # A shell or srun that was given the same words is not the launcher.
        if module in (_TORCHRUN, _OLD_LAUNCHER) and "python" in os.path.basename(command[0]):
            arguments = command[place + 1 :]
            of_program = importlib.import_module(module).parse_args(arguments).training_script_args
            options = arguments[: -len(of_program) - 1]
            return ["-m", module, *(option for option in options if option not in _ABOUT_THE_PROGRAM)]
    return []
