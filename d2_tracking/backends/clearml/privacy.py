"""What a job's clearml.conf keeps off the server, for a `sync` that has another clearml.conf.

The training process does not import the SDK, which has the parser. So it searches the file's text, and where
that is unclear it takes a setting for switched off.
"""

import os
import re
from pathlib import Path

DIFF = "development.store_uncommitted_code_diff"
CONSOLE = "development.worker.log_stdout"

_TEXT_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|(?:#|(?<!\S)//).*')
_INCLUDE = re.compile(r'\binclude\s+(?:\w+\s*\(\s*)*"([^"]+)"', re.IGNORECASE)


def choices() -> dict[str, str]:
    """Return "on" or "off" by key under `sdk`, for `TrackerSettings.extra`. An unknown one is left out."""
    text, is_whole = _read(_files())
    found = {}
    for key in (DIFF, CONSOLE):
        values = re.findall(rf'\b{key.rpartition(".")[2]}"?\s*[:=]\s*([^\s,}}]*)', text)
        if any(value.lower() != "true" for value in values):
            found[key] = "off"
        elif is_whole:
            found[key] = "on"
    return found


def _files() -> list[str]:
    """Return those that the SDK would read."""
    file, folder = (
        os.environ.get(f"CLEARML_CONFIG_{name}") or os.environ.get(f"TRAINS_CONFIG_{name}")
        for name in ("FILE", "PATH")
    )
    files = [os.path.expanduser(each) for each in ([file] if file else ["~/trains.conf", "~/clearml.conf"])]
    return files + (
        [str(each) for each in Path(os.path.expanduser(folder)).glob("*/*.conf")] if folder else []
    )


def _read(files: list[str]) -> tuple[str, bool]:
    """Return their text and that of the files they include, without comments, and whether that is all."""
    texts: dict[str, str] = {}
    is_whole = True
    while files:
        file = files.pop()
        try:
            if (real := os.path.realpath(file)) in texts or not os.path.isfile(file):
                continue
            texts[real] = _TEXT_OR_COMMENT.sub(r"\1", Path(file).read_text("utf-8", "replace"))
        except (OSError, ValueError):
            is_whole = False
            continue
        for name in _INCLUDE.findall(texts[real]):
            files.append(os.path.join(os.path.dirname(file), name.removeprefix("file://")))
            is_whole &= not name.startswith(("http://", "https://"))
    return "\n".join(texts.values()), is_whole
