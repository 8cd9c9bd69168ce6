"""Keeping secrets out of everything that we write, and so off every tracker.

The process has one `redactor`. Every record passes it on its way into the journal, and so does every line
that we log. Code that shortens, escapes or draws a text must call `redact` first, because a secret that was
cut or altered is no longer recognised.
"""

import enum
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..util import logger
from .records import Record, Scalars

REDACTED = "<redacted>"
_SHORTEST = 6  # A shorter secret is hidden beside its name only: elsewhere it would match innocent text.
_SHORTEST_PART = 12  # A word of a longer secret is also hidden by itself from this length on.

# How many signatures of URLs are remembered. A data set may have a signed URL for each image, and a signature
# inside its URL is found without being remembered.
_MAX_SIGNATURES = 100
# Fields that lead to a file, a process or a tracker's run, or hold code. A placeholder would break them, so
# whoever fills them leaves secrets out.
_VERBATIM = {"path", "fingerprint", "sha256", "process", "trackers", "diff"}
_NOT_A_VALUE = {"", "none", "null", "true", "false", REDACTED}

# A secret that is a plain word or number is hidden where it stands alone, and not in a name or a path.
_ORDINARY = re.compile(r"[A-Za-z][a-z]{,10}|\d{1,11}")

# Each of the next six patterns has two groups: the text before the secret, and the secret.
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)([^\s/]+)(?=@)")
_URL_TOKEN = re.compile(r"(https?://)([^\s/:@]+)(?=@)")
_URL_QUERY = re.compile(r"([?&](?:key|sig|signature|x-(?:amz|goog)-signature)=)([^\s&'\"]+)", re.IGNORECASE)
# The path of a webhook's URL is its password. A URL without a long word in its path is a page about webhooks.
_WEBHOOK = re.compile(
    r"(https?://(?:hooks\.[\w.-]+/|[\w./-]*?\bwebhook\w*[\w.-]*/|api\.telegram\.org/bot))"
    r"((?=[\w/:@.-]*[A-Za-z0-9]{16})[\w/:@.-]*[\w-])"
)
_KNOWN_SHAPE = re.compile(
    r"(\b)((?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-)(?=[a-z_-]*[A-Z0-9])[\w-]{20,}|AKIA[0-9A-Z]{16})"
)
_BEARER = re.compile(r"(\bBearer |Authorization['\"]?: ['\"]?(?:Basic|Token) )([\w.~+/=-]{8,})")

_FLAG = re.compile(r"--?[\w.-]+")
_FLAG_OR_KEY = re.compile(r"--?[\w.-]+|[A-Z][\w.]*")  # An argument that may name the next argument.
_CONFIG_KEY = re.compile(r"[A-Z][A-Z_]*(\.\w+)*|[\w.]+\.\w+=.*")  # A config override ends a flag's values.
_NAME = re.compile(r"(?<![\w.-])([\w.-]+)(['\"]?[ \t]*[:=][ \t]*|['\"], (?=['\"]))")
_VALUE = re.compile(r"'((?:[^'\n]|'')*)'|\"([^\"\n]*)\"|([^\s,;&'\"(){}\[\]]+)")
_LITERAL = re.compile(r"(?<![\w.-])([\w.-]+)(?:['\"]\]?)?[ \t]*(?:: \w+ )?[:=][ \t]*['\"]([^'\"\s{}]+)['\"]")


def without_credentials(url: str) -> str:
    """Remove the login and the secret query fields from a URL.

    Unlike a redacted URL, the result can still be used. An ssh URL keeps its user name, which ssh needs.
    """
    scheme, separator, rest = url.partition("://")
    host, slash, rest = rest.partition("/")
    user, at, host = host.rpartition("@")
    login = ""
    if scheme == "ssh":
        login = user.partition(":")[0] + at
    address, _, query = f"{host}{slash}{rest}".partition("?")
    query = "&".join(field for field in query.split("&") if not _is_credential(field))
    if query:
        address += f"?{query}"
    return f"{scheme}{separator}{login}{address}"


class Redactor:
    """Replaces secrets with `REDACTED`.

    A secret is recognised by the name beside it, or by its shape. The redactor then learns it, and hides it
    wherever else it appears.
    """

    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._signatures: deque[str] = deque(maxlen=_MAX_SIGNATURES)
        self._clean_series: set[str] = set()  # Names that hold no secret, so that `write()` need not look.
        self._command: list[str] = []
        self.read_process()

    def read_process(self) -> None:
        """Learn the secrets in the environment and the command line, which a script can change any time."""
        for name in filter(_names_a_secret, os.environ):
            value = os.environ.get(name, "")
            if _is_secret_anywhere(name, value):
                self._learn(value)
        if self._command != sys.argv:
            self._command = list(sys.argv)
            self.arguments(self._command)

    def record(self, record: Record) -> Record:
        """Return a record with the secrets hidden in all its texts: names, headings and cells too."""
        if isinstance(record, Scalars) and self._clean_series.issuperset(record.values):
            return record
        self.read_process()
        fields = {name: value for name, value in vars(record).items() if name not in _VERBATIM}
        everything = "\n".join(_texts_in([*fields.values()]))
        if self.text(everything) != everything:
            return replace(record, **{name: self._hidden(value) for name, value in fields.items()})
        if isinstance(record, Scalars):
            self._clean_series.update(record.values)
        return record

    def finds_secret_in(self, code: str) -> bool:
        """Return whether source code holds a secret.

        That is a secret which is known or has a well-known shape, or a literal assigned to a secret's name.
        """
        self.read_process()
        self.text(code)  # Learns the secrets that have a well-known shape.
        if self._without_known(code) != code:
            return True
        return any(
            len(value) >= _SHORTEST and _is_set(value) and _is_secret_anywhere(name, value)
            for name, value in _LITERAL.findall(code)
        )

    def value(self, name: str, value: Any) -> Any:
        """Return a config's value with its secrets hidden. `name` is its dotted key; its types are JSON's."""
        if isinstance(value, Mapping):
            return {key: self.value(f"{name}.{key}", item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            if len(value) == 2 and str(value[0]).lower() in ("authorization", "x-api-key"):  # An HTTP header.
                return [value[0], self.value(value[0], value[1])]
            return [self.value(name, item) for item in value]
        if isinstance(value, str | int) and _is_set(str(value)) and _is_secret(name, str(value)):
            if _is_secret_anywhere(name, str(value)):
                self._learn(str(value))
            return REDACTED
        return self._hidden(value)

    def arguments(self, arguments: Sequence[str]) -> list[str]:
        """Return a command line with its secrets hidden.

        This covers `--token X`, `--tokens X Y`, `--token=X`, yacs's `KEY X` and LazyConfig's `key=X`.
        """
        result: list[str] = []
        previous = ""
        flag = ""  # The flag whose values are being read.
        for argument in arguments:
            name, equals, value = argument.partition("=")
            if argument.startswith("-") or _CONFIG_KEY.fullmatch(argument):
                flag = ""
            if _FLAG_OR_KEY.fullmatch(previous) and not argument.startswith("--"):
                result.append(self.value(previous, argument))
            elif _names_a_secret(flag):
                result.append(self.value(flag, argument))
            elif equals and re.fullmatch(r"[\w.+-]+", name):
                result.append(f"{name}={self.value(name, value)}")
            else:
                result.append(self.text(argument))
            previous = argument
            if _FLAG.fullmatch(argument):
                flag = argument
        # A secret that was learnt from a later argument may also stand in an earlier one.
        return [self._without_known(argument) for argument in result]

    def text(self, text: str) -> str:
        """Return a text with its secrets hidden: by their shape, by the name beside them, or as learnt."""
        for pattern in (_URL_PASSWORD, _URL_TOKEN, _URL_QUERY, _WEBHOOK, _KNOWN_SHAPE, _BEARER):
            text = pattern.sub(self._hide_match, text)
        for secret in self._longest_first():
            if " " in secret:  # `_without_named_secrets` would hide only its first word.
                text = text.replace(secret, REDACTED)
        return self._without_known(_without_named_secrets(text))

    def _without_known(self, text: str) -> str:
        """Hide only the secrets that have been learnt."""
        for secret in self._longest_first():
            if secret in text and _ORDINARY.fullmatch(secret):
                text = re.sub(rf"(?<![\w/.-]){secret}(?![\w/-]|\.\w)", REDACTED, text)
            else:
                text = text.replace(secret, REDACTED)
        return text

    def _longest_first(self) -> list[str]:
        return sorted([*self._secrets, *self._signatures], key=len, reverse=True)

    def _hidden(self, value: Any) -> Any:
        """Return nested values with `text` applied to each string in them, dict keys included."""
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def _hide_match(self, match: re.Match[str]) -> str:
        """Return the replacement for a match of one of the patterns in `text`, and learn its secret."""
        before, secret = match.groups()
        if match.re is _KNOWN_SHAPE and not _is_generated(secret):
            return match[0]
        if match.re is _URL_QUERY:
            self._signatures.extend(_forms_of(secret).difference(self._signatures))
        elif match.re is not _URL_TOKEN or len(secret) >= 20:  # A short login is only a user name.
            self._learn(secret)
        return before + REDACTED

    def _learn(self, secret: str) -> None:
        forms = _forms_of(secret)
        if not forms <= self._secrets:
            self._secrets.update(forms)
            self._clean_series.clear()


def redact(text: str) -> str:
    """Return a text with its secrets hidden."""
    redactor.read_process()
    return redactor.text(text)


def _texts_in(value: Any) -> Iterator[str]:
    """Yield every string in nested values, dict keys included. A list of numbers is skipped at once."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in([*value, *value.values()])
    elif isinstance(value, list | tuple) and not {int, float}.issuperset(map(type, value)):
        for item in value:
            yield from _texts_in(item)


def _without_named_secrets(text: str) -> str:
    """Hide the values in `name=value`, `name: value` and `'name', 'value'` if the name is a secret's."""
    parts = []
    done = 0  # How much of the text is in `parts`.
    for name in _NAME.finditer(text):
        if name.end() <= done or not _names_a_secret(name[1]):
            continue
        value = _VALUE.match(text, name.end())
        if value:
            group = value.lastindex or 0  # The value without its quotes.
            if _is_secret_in_text(name[1], value[group]):
                parts += [text[done : value.start(group)], REDACTED]
                done = value.end(group)
    return "".join([*parts, text[done:]])


def _is_secret_in_text(name: str, value: str) -> bool:
    is_scheme = value in ("Bearer", "Basic", "Token")
    is_prose = len(value) < _SHORTEST and not surely_names_a_secret(name)  # As in "token: cat".
    return _is_set(value) and not is_scheme and not is_prose and _is_secret(name, value)


def _forms_of(secret: str) -> set[str]:
    """Return the forms in which a secret may appear in a text, or none if it is too short to recognise."""
    if len(secret) < _SHORTEST or not _is_set(secret):
        return set()
    # YAML, in which detectron2 logs the config, doubles quotes, folds long values and indents lines.
    whole = {secret, secret.replace("'", "''")}
    parts = set(" ".join(whole).split())
    parts.add(secret.rpartition("/")[2])  # What is left of a URL's secret in a file's base name.
    return whole | {part for part in parts if len(part) >= _SHORTEST_PART}


def _is_credential(field: str) -> bool:
    """Return whether a `name=value` field of a URL's query holds a credential."""
    name, _, value = field.partition("=")
    if name == "odbc_connect":  # SQLAlchemy takes a whole connection string there, password included.
        return True
    return _is_secret(name, value) or (_names_a_secret(name) and value.isdigit())


def _is_generated(token: str) -> bool:
    """Return whether a match of `_KNOWN_SHAPE` is a real token.

    Data sets and folders are called `hf_...` and `sk-...` too, but their names consist of words and numbers.
    """
    if not token.startswith(("hf_", "sk-")):
        return True
    parts = re.findall(r"[^\W_]{14,}", token)
    words = r"(([A-Z]?[a-z]{3,}|[A-Z]{3,}|v)\d*)+"
    return any(len(part) >= 24 or not re.fullmatch(words, part) for part in parts)


def _is_set(value: str) -> bool:
    return value.lower() not in _NOT_A_VALUE


def _redact_line(line: logging.LogRecord) -> bool:
    """Hide the secrets in a line that we log. As a logging filter, it lets every line through."""
    line.msg = redact(line.getMessage())
    line.args = ()
    return True


# Deciding whether a value is a secret, from its form and its name: a config key, a flag, an environment
# variable or the like. The less certain the name, the more the value must look like a secret.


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


def _names_a_secret(name: str) -> bool:
    """Return whether some value under this name could be a secret."""
    return _certainty(name) > _Certainty.NOT


def surely_names_a_secret(name: str) -> bool:
    """Return whether the name leaves no doubt, as "password" does and "token" does not."""
    return _certainty(name) == _Certainty.SURELY


def _is_secret(name: str, value: str) -> bool:
    """Return whether to hide a value where it stands under this name, which may be a dotted path."""
    certainty = _certainty(name)
    if certainty == _Certainty.NOT or _is_path(value):
        return False
    if certainty == _Certainty.HARDLY:
        return bool(_GENERATED.fullmatch(value))
    if _NUMBER.fullmatch(value):  # A password may be all digits.
        return certainty == _Certainty.SURELY and value.isdigit() and len(value) >= 6
    return certainty > _Certainty.PERHAPS or not _WORDS.fullmatch(value)


def _is_secret_anywhere(name: str, value: str) -> bool:
    """Return whether to hide a value wherever it appears, and not only beside this name.

    A round number is not, and neither is a plain word under a name like INIT_TOKEN, which may be "person".
    """
    if not _is_secret(name, value) or (value.isdigit() and value.endswith("000")):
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


redactor = Redactor()
logger.addFilter(_redact_line)
