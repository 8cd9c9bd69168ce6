"""Deciding whether a value is a secret, from its name and its form.

The name is that of a config key, a flag, an environment variable or the like. The less certain the name, the
more the value must look like a secret.
"""

import enum
import os
import re
from functools import lru_cache


class _Certainty(enum.IntEnum):
    """How surely a name stands for a secret."""

    NOT = 0
    HARDLY = 1  # The `key` of `wandb.login`, but also that of `sorted`, and CHECKPOINT_KEY.
    PERHAPS = 2  # TOKEN_PROD and TOKENS.staging, but also TOKEN_MIXER.
    LIKELY = 3  # REPO_TOKEN, but also INIT_TOKEN and MAX_TOKEN.
    SURELY = 4  # PGPASSWORD, API_KEYS and GITHUB_TOKEN_RO.


# Splits a keyword off a name written as one word, like PGPASSWORD. "secretary" and "tokenizer" stay whole.
_STEM = re.compile(
    r"(password|passwd|passphrase|credential|webhook|secret(?!ar|io|iv|or|ed\b)|token(?!i[sz])"
    r"|key(?!point|word|frame|board))(s\b)?"
)
# These words make a name certain, wherever they stand in it.
_SECRET_WORDS = {"secret", "password", "passwd", "passphrase", "credential", "creds"}
# "key", "token" and "webhook" are certain after one of these purposes, or beside one of the services.
_PURPOSES = (
    *("api", "access", "account", "auth", "bearer", "client", "encryption", "license", "private"),
    *("refresh", "signing"),
)
_SERVICES = {"anthropic", "app", "aws", "azure", "clearml", "comet", "databricks", "discord", "gh", "github"}
_SERVICES |= {"gitlab", "hf", "hub", "huggingface", "kaggle", "mlflow", "neptune", "openai", "roboflow"}
_SERVICES |= {"slack", "telegram", "wandb"}
_BEFORE_PASS = {"admin", "db", "ftp", "mail", "mysql", "pg", "proxy", "redis", "smtp", "ssh", "user"}
_AMBIGUOUS = {"token", "auth", "authorization", "webhook"}
# After these words, "token" is a language or transformer model's, and no secret.
_OF_A_MODEL = {"bos", "class", "cls", "end", "eos", "image", "mask", "pad", "sep", "special", "start", "unk"}
# A name that ends in one of these words says where a secret is kept, or what kind of authentication is used.
_OF_A_PLACE = {"dir", "file", "path", "sock"}
_OF_A_KIND = {"backend", "method", "mode", "name", "provider", "scheme", "target", "type"}

_NUMBER = re.compile(r"[-+]?(\d+|\d*\.\d+(e[-+]?\d+)?|\de[-+]?\d{1,2})")
_FILE = re.compile(r"[\w./~-]+\.(json|ya?ml|toml|ini|cfg|conf|txt|env|pem|crt|p12|pth|pkl|py)")
_FOLDERS = re.compile(r"(~|\.\.?|/[a-z_]+)(/[a-z0-9_.-]+)+/?")
_GENERATED = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{16})[\w+/=-]{20,}")
_WORDS = re.compile(r"([A-Z]?[a-z]{2,14}([_. ]|(?=[A-Z])|$))+|[A-Z]{2,11}|[<\[].*[>\]]")


def names_a_secret(name: str) -> bool:
    """Return whether some value under this name could be a secret."""
    return _certainty(name) > _Certainty.NOT


def surely_names_a_secret(name: str) -> bool:
    """Return whether the name leaves no doubt, as "password" does and "token" does not."""
    return _certainty(name) == _Certainty.SURELY


def is_secret(name: str, value: str) -> bool:
    """Return whether to hide a value where it stands under this name, which may be a dotted path."""
    certainty = _certainty(name)
    if certainty == _Certainty.NOT or _is_path(value):
        return False
    if certainty == _Certainty.HARDLY:
        return bool(_GENERATED.fullmatch(value))
    if _NUMBER.fullmatch(value):  # A password may be all digits.
        return certainty == _Certainty.SURELY and value.isdigit() and len(value) >= 6
    return certainty > _Certainty.PERHAPS or not _WORDS.fullmatch(value)


def is_secret_anywhere(name: str, value: str) -> bool:
    """Return whether to hide a value wherever it appears, and not only beside this name.

    A round number is not, and neither is a plain word under a name like INIT_TOKEN, which may be "person".
    """
    if not is_secret(name, value) or (value.isdigit() and value.endswith("000")):
        return False
    is_qualified = _certainty(name) == _Certainty.LIKELY and len(_words(name.rpartition(".")[2])) > 1
    return not (is_qualified and re.fullmatch(r"[a-z]{1,11}", value))


@lru_cache(4096)
def _certainty(name: str) -> _Certainty:
    """Return how certain it is, from a name's words alone, that its value is a secret."""
    words = _words(name)
    if not words or words[-1] in _OF_A_PLACE:
        return _Certainty.NOT
    found = _Certainty.NOT
    if words[-1] in ("key", "key+"):
        found = _Certainty.HARDLY
    before = ""
    for index, word in enumerate(words):
        after = words[index + 1 :]
        singular = word.removesuffix("+")
        if _is_secret_word(singular, before, after):
            return _Certainty.SURELY
        if singular in _AMBIGUOUS and before not in _OF_A_MODEL and words[-1] not in _OF_A_KIND:
            is_last_and_singular = not after and word == singular
            found = _Certainty.LIKELY if is_last_and_singular else _Certainty.PERHAPS
        before = word
    return found


def _is_secret_word(word: str, before: str, after: list[str]) -> bool:
    """Return whether a word surely stands for a secret, given the word before it and the words after it."""
    if word in ("key", "token", "webhook"):
        return before.endswith(_PURPOSES) or not _SERVICES.isdisjoint([before, *after])
    if word in ("pass", "pwd"):
        return before in _BEFORE_PASS
    return word in _SECRET_WORDS


def _words(name: str) -> list[str]:
    """Return the name's words in lower case. A keyword of `_STEM` in the plural ends in `+`, not in `s`."""
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    return _STEM.sub(_separate_keyword, words).split()


def _separate_keyword(match: re.Match[str]) -> str:
    keyword, plural = match.groups()
    return f" {keyword}+ " if plural else f" {keyword} "


def _is_path(value: str) -> bool:
    """Return whether a value looks like a path, or is the absolute path of something that exists.

    A key in base64 may begin with a slash too, but has capitals and names no file.
    """
    if _FILE.fullmatch(value) or _FOLDERS.fullmatch(value):
        return True
    return value.startswith("/") and os.path.lexists(value)
