"""Finding the images of a COCO file, whose names may be their paths where they were labelled."""

import filecmp
import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from .objects import Entry, Warn, update

_SPLIT = re.compile(r"(?<![a-z])(?:(train|test)(?:ing)?|(val)(?:id|idation)?)(?![a-z])")
_FOLDERS_COMPARED = 100  # Each image may come from a folder of its own, and each comparison reads the disk.


def find_images(images: list[Entry], root: str, warn: Warn) -> bool:
    """Make each `file_name` that of a file in the folder `root`, and return whether any changed."""
    folder, changed = _Folder(root), False
    missing: list[str] = []
    repeated: list[str] = []
    given_as: dict[str, str] = {}
    shortened: dict[tuple[str, ...], tuple[str, str]] = {}  # An example for each path that was cut off.
    for image in images:
        name = image["file_name"]
        if (found := folder.find(name)) is None:
            missing.append(name)
            continue
        if found in given_as:
            if given_as[found] != name:
                raise ValueError(f"{given_as[found]!r} and {name!r} both lead to {found!r} in {root}.")
            repeated.append(name)
        given_as[found] = name
        if found != name and (cut := _parts(_unescaped(name))[: -len(_parts(found))]):
            shortened.setdefault(tuple(cut), (name, found))
        changed |= update(image, file_name=found)
    if missing:
        raise ValueError(
            f"{len(missing)} of its {len(images)} images are not in {root}, such as {missing[0]!r}."
            + _where_instead(missing[0], root)
        )
    doubts = [_doubt(name, found, root) for name, found in islice(shortened.values(), _FOLDERS_COMPARED)]
    if doubt := next(filter(None, doubts), None):
        warn(doubt)
    if repeated:
        warn(
            f"{len(repeated)} of its {len(images)} images repeat another under a new id, such as "
            f"{repeated[0]!r}. Each counts as an image of its own, with only the objects of its id."
        )
    return changed


class _Folder:
    """Looks names up in listings, since a network disk takes long to answer for each file."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._listings: dict[str, dict[str, str] | None] = {}

    def find(self, name: str) -> str | None:
        """Return the name if it leads to a file, and otherwise its longest ending that does."""
        if self._follow(name.split("/")) == name or os.path.isfile(os.path.join(self._root, name)):
            return name
        return next(filter(None, map(self._follow, _endings(name))), None)

    def _follow(self, parts: list[str]) -> str | None:
        path = ""
        for place, part in enumerate(parts, 1):
            is_file = place == len(parts)
            step = part if is_file else f"{part}/"
            if part in (".", "..") or (listing := self._list(path)) is None:
                found = step if os.path.exists(os.path.join(self._root, path, step)) else None
            else:
                found = listing.get(step) or listing.get(f"/{_folded(step)}")
            if not (part and found):
                return None
            path += found
        return path

    def _list(self, path: str) -> dict[str, str] | None:
        """Map each name, and its folded form after a slash, to the name. A folder's ends in a slash."""
        if path not in self._listings:
            try:
                with os.scandir(os.path.join(self._root, path)) as entries:
                    names = [e.name + "/" * e.is_dir() for e in entries if e.is_file() or e.is_dir()]
                self._listings[path] = {key: name for name in names for key in (name, f"/{_folded(name)}")}
            except OSError:  # A folder may forbid listing, and still give its files.
                self._listings[path] = None
        return self._listings[path]


def _doubt(name: str, found: str, root: str) -> str | None:
    """Say why a file that has only the ending of `name` may be another image. Raise if it surely is."""
    given, path = _parts(_unescaped(name)), Path(root, found)
    named = next((each for each in _nearby(given, len(_parts(found)), root) if os.path.isfile(each)), None)
    if named and _are_equal(named, path):
        return None
    splits = {_split(given[:-1]), _split(list(path.parts[:-1]))}
    is_other_split = len(splits - {None}) == 2
    if named and is_other_split:
        raise ValueError(
            f"{name!r} is not in {root}, where {found!r} is an image of another split. "
            f"It names {named}, so give that image's folder as IMAGES."
        )
    if named:
        return f"{name!r} is read from {path}, though {named} exists and differs. Check IMAGES."
    if is_other_split or _folded(given[-2]) != _folded(path.parent.name):
        return f"{name!r} is read from {path}. If that is another image of the same name, correct IMAGES."
    return None


def _nearby(given: list[str], matched: int, root: str) -> Iterator[Path]:
    """Yield the places around `root` that more than `matched` parts of the name would lead to."""
    for start in range(len(given) - matched):
        yield from (Path(above, *given[start:]) for above in Path(root).parents[:3])


def _are_equal(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other) or filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


def _split(folders: list[str]) -> str | None:
    """Return the split that an image's folder is named after, or the one above, as in `val/images`."""
    for folder in reversed(folders[-2:]):
        if match := _SPLIT.search(folder.lower()):
            return match[1] or match[2]
    return None


def _where_instead(name: str, root: str) -> str:
    """CVAT and FiftyOne export the images a folder or two down, and name them without those."""
    last = "".join(_parts(name)[-1:])
    for folder, below, names in islice(os.walk(root), 1000):
        below.sort()
        if last in names:
            return f" A file of that name is in {folder}. If it is the one, give that folder as IMAGES."
    return ""


def _endings(name: str) -> list[list[str]]:
    """List the longest first."""
    spellings = dict.fromkeys([name, _unescaped(name), unquote(name)])
    endings = [parts[start:] for parts in map(_parts, spellings) for start in range(len(parts))]
    return sorted(endings, key=len, reverse=True)


def _unescaped(name: str) -> str:
    """An address may end in a query, and Label Studio's has the path in one."""
    return unquote(name.replace("?d=", "/").partition("?")[0])


def _parts(name: str) -> list[str]:
    return [part for part in re.split(r"[\\/]", name) if part not in ("", ".")]


def _folded(name: str) -> str:
    """Windows and macOS ignore case, and macOS decomposes accents."""
    return unicodedata.normalize("NFC", name).casefold()
