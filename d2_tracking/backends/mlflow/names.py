"""Names and text that MLflow accepts. Pure functions, so every uploader arrives at the same ones."""

import hashlib
import re
from functools import lru_cache

from ..display import shortened

_LONGEST_KEY = 250
_LONGEST_FILE_BYTES = 150  # Leaves room for an image's step and time within a file system's 255.
_CUT = " ... "


@lru_cache(maxsize=1 << 15)
def key(name: str) -> str:
    """For a metric, a parameter or a tag. A legal name stays as it is."""
    # MLflow wants a normalised relative path, since its file store makes one of each key.
    is_path = not name.startswith("..") and not {"", ".", ".."} & set(name.split("/"))
    if is_path and len(name) <= _LONGEST_KEY and re.fullmatch(r"[\w/.: -]+", name):
        return name
    return _rewritten(name, r"[^\w/.: -]", _LONGEST_KEY)


def path(name: str) -> str:
    """For an artifact. The SDK puts paths into URLs unquoted, and the UI splits images' at + and %."""
    is_path = all(part and part == part.strip(". ") for part in name.split("/"))
    if is_path and re.fullmatch(r"[\w/. -]+", name) and len(name.encode()) <= _LONGEST_FILE_BYTES:
        return name
    return _rewritten(name, r"[^\w/. -]", _LONGEST_FILE_BYTES)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:8]


def value(text: str, longest: int) -> str:
    """Protobuf refuses lone surrogates and PostgreSQL NULs. A cut spares the end: tracebacks need it."""
    return shortened(text.replace("\0", "").encode(errors="replace").decode(), longest)


def _rewritten(name: str, illegal: str, most_bytes: int) -> str:
    """What is readable of the name, then a digest that keeps it apart from its look-alikes."""
    text = name.replace("@", "_at_")
    text = re.sub(rf"(?:{illegal}| )+", lambda run: " " if " " in run[0] else "_", text)
    text = "/".join(filter(None, (part.strip("._ ") for part in text.split("/"))))
    encoded, suffix = text.encode(), f"-{digest(name)}"
    half = (most_bytes - len(suffix) - len(_CUT)) // 2
    if len(encoded) + len(suffix) > most_bytes:
        text = encoded[:half].decode(errors="ignore") + _CUT + encoded[-half:].decode(errors="ignore")
    return (text or "unnamed") + suffix
