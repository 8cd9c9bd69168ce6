"""Deciding from a name, and from the look of its value, whether that value is a secret."""

import enum
import os
import re
from functools import lru_cache


class _Telling(enum.IntEnum):
    """How surely a name stands for a secret."""

    NOT = 0
    HARDLY = 1  # The `key` of `wandb.login`, but also that of `sorted`, and CHECKPOINT_KEY.
    PERHAPS = 2  # TOKEN_PROD and TOKENS.staging, but also TOKEN_MIXER.
    LIKELY = 3  # REPO_TOKEN, but also INIT_TOKEN and MAX_TOKEN.
    SURELY = 4  # PGPASSWORD, API_KEYS and GITHUB_TOKEN_RO.


# Parts names that are written as one word, as in PGPASSWORD, and leaves "secretary" and "tokenizer" whole.
_STEM = re.compile(
    r"(password|passwd|passphrase|credential|webhook|secret(?!ar|io|iv|or|ed\b)|token(?!i[sz])"
    r"|key(?!point|word|frame|board))(s\b)?"
)
_ANYWHERE = {"secret", "password", "passwd", "passphrase", "credential", "creds"}
_PURPOSES = (
    *("api", "access", "account", "auth", "bearer", "client", "encryption", "license", "private"),
    *("refresh", "signing"),
)
_SERVICES = {"anthropic", "app", "aws", "azure", "clearml", "comet", "databricks", "discord", "gh", "github"}
_SERVICES |= {"gitlab", "hf", "hub", "huggingface", "kaggle", "mlflow", "neptune", "openai", "roboflow"}
_SERVICES |= {"slack", "telegram", "wandb"}
_BEFORE_PASS = {"admin", "db", "ftp", "mail", "mysql", "pg", "proxy", "redis", "smtp", "ssh", "user"}
_AMBIGUOUS = {"token", "auth", "authorization", "webhook"}
# Language and transformer models have tokens that are no secret.
_OF_A_MODEL = {"bos", "class", "cls", "end", "eos", "image", "mask", "pad", "sep", "special", "start", "unk"}
# A name that ends so says where a secret is kept.
_OF_A_PLACE = {"dir", "file", "path", "sock"}
_OF_A_KIND = {"backend", "method", "mode", "name", "provider", "scheme", "target", "type"}

_NUMBER = re.compile(r"[-+]?(\d+|\d*\.\d+(e[-+]?\d+)?|\de[-+]?\d{1,2})")
_FILE = re.compile(r"[\w./~-]+\.(json|ya?ml|toml|ini|cfg|conf|txt|env|pem|crt|p12|pth|pkl|py)")
_FOLDERS = re.compile(r"(~|\.\.?|/[a-z_]+)(/[a-z0-9_.-]+)+/?")
_GENERATED = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{16})[\w+/=-]{20,}")
_WORDS = re.compile(r"([A-Z]?[a-z]{2,14}([_. ]|(?=[A-Z])|$))+|[A-Z]{2,11}|[<\[].*[>\]]")


def names_a_secret(name: str) -> bool:
    """Return whether some value under this name could be a secret."""
    return _telling(name) > _Telling.NOT


def surely_names_a_secret(name: str) -> bool:
    """Return whether the name leaves no doubt, as "password" does and "token" does not."""
    return _telling(name) == _Telling.SURELY


def is_secret(name: str, value: str) -> bool:
    """Return whether to hide a value where it stands under this name, which may be a dotted path."""
    telling = _telling(name)
    if not telling or _is_path(value):
        return False
    if telling == _Telling.HARDLY:
        return bool(_GENERATED.fullmatch(value))
    if _NUMBER.fullmatch(value):  # A password may be all digits.
        return telling == _Telling.SURELY and value.isdigit() and len(value) >= 6
    return telling > _Telling.PERHAPS or not _WORDS.fullmatch(value)


def is_secret_anywhere(name: str, value: str) -> bool:
    """Return whether to hide the value in other places too. A model's INIT_TOKEN may be "person"."""
    if not is_secret(name, value) or (value.isdigit() and value.endswith("000")):
        return False
    is_qualified = _telling(name) == _Telling.LIKELY and len(_words(name.rpartition(".")[2])) > 1
    return not (is_qualified and re.fullmatch(r"[a-z]{1,11}", value))


@lru_cache(4096)
def _telling(name: str) -> _Telling:
    words = _words(name)
    if not words or words[-1] in _OF_A_PLACE:
        return _Telling.NOT
    found = _Telling.HARDLY if words[-1] in ("key", "key+") else _Telling.NOT
    for place, word in enumerate(words):
        before, after = words[place - 1] if place else "", words[place + 1 :]
        is_qualified = before.endswith(_PURPOSES) or before in _SERVICES or not _SERVICES.isdisjoint(after)
        word, is_plural = word.removesuffix("+"), word.endswith("+")
        if (
            word in _ANYWHERE
            or (word in ("key", "token", "webhook") and is_qualified)
            or (word in ("pass", "pwd") and before in _BEFORE_PASS)
        ):
            return _Telling.SURELY
        if word in _AMBIGUOUS and before not in _OF_A_MODEL and words[-1] not in _OF_A_KIND:
            found = max(found, _Telling.PERHAPS if after or is_plural else _Telling.LIKELY)
    return found


def _words(name: str) -> list[str]:
    """Return the name's words in lower case. A telling word in the plural ends in `+` instead of `s`."""
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    return _STEM.sub(lambda stem: f" {stem[1]}{'+' if stem[2] else ''} ", words).split()


def _is_path(value: str) -> bool:
    """A key in base64 may begin with a slash too, but has capitals and names no file."""
    is_absolute = value.startswith("/")
    return bool(
        _FILE.fullmatch(value) or _FOLDERS.fullmatch(value) or (is_absolute and os.path.lexists(value))
    )
