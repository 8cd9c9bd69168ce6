"""Keeping secrets out of everything that we write, and so off every tracker.

The process has one `redactor`. Every record passes it on its way into the journal, and so does every line
that we log. Code that shortens, escapes or draws a text calls `redact` first: part of a secret goes unseen.
"""

import logging
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..util import logger
from .records import Record, Scalars
from .secret_names import is_secret, is_secret_anywhere, names_a_secret, surely_names_a_secret

REDACTED = "<redacted>"
_SHORTEST = 6  # A shorter secret is hidden beside its name only: elsewhere it would match innocent text.
_SHORTEST_PART = 12

_MOST_SIGNATURES = 100  # A data set may have one for each image, and in its URL each is found anyway.
# Fields that lead to a file, a process or a tracker's run, or hold code. A placeholder would break them, so
# whoever fills them leaves secrets out.
_VERBATIM = {"path", "fingerprint", "sha256", "process", "trackers", "diff"}
_NOT_A_VALUE = {"", "none", "null", "true", "false", REDACTED}

# A secret that is a plain word or number is hidden where it stands alone, and not in a name or a path.
_ORDINARY = re.compile(r"[A-Za-z][a-z]{,10}|\d{1,11}")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)([^\s/]+)(?=@)")
_URL_TOKEN = re.compile(r"(https?://)([^\s/:@]+)(?=@)")
_URL_QUERY = re.compile(r"([?&](?:key|sig|signature|x-(?:amz|goog)-signature)=)([^\s&'\"]+)", re.IGNORECASE)
# The rest of such an address is its password. One with no long word in it is a page about webhooks.
_WEBHOOK = re.compile(
    r"(https?://(?:hooks\.[\w.-]+/|[\w./-]*?\bwebhook\w*[\w.-]*/|api\.telegram\.org/bot))"
    r"((?=[\w/:@.-]*[A-Za-z0-9]{16})[\w/:@.-]*[\w-])"
)
_KNOWN_SHAPE = re.compile(
    r"(\b)((?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-)(?=[a-z_-]*[A-Z0-9])[\w-]{20,}|AKIA[0-9A-Z]{16})"
)
_BEARER = re.compile(r"(\bBearer |Authorization['\"]?: ['\"]?(?:Basic|Token) )([\w.~+/=-]{8,})")
_FLAG = re.compile(r"--?[\w.-]+")
_CONFIG_KEY = re.compile(r"[A-Z][A-Z_]*(\.\w+)*|[\w.]+\.\w+=.*")  # It ends the values of a flag.
_NAME = re.compile(r"(?<![\w.-])([\w.-]+)(['\"]?[ \t]*[:=][ \t]*|['\"], (?=['\"]))")
_VALUE = re.compile(r"'((?:[^'\n]|'')*)'|\"([^\"\n]*)\"|([^\s,;&'\"(){}\[\]]+)")
_LITERAL = re.compile(r"(?<![\w.-])([\w.-]+)(?:['\"]\]?)?[ \t]*(?:: \w+ )?[:=][ \t]*['\"]([^'\"\s{}]+)['\"]")


def without_credentials(url: str) -> str:
    """The URL stays usable, which it would not with a placeholder in it. ssh needs its user's name."""
    scheme, separator, rest = url.partition("://")
    host, slash, rest = rest.partition("/")
    user, at, host = host.rpartition("@")
    login = user.partition(":")[0] + at if scheme == "ssh" else ""
    place, _, query = f"{host}{slash}{rest}".partition("?")
    kept = "&".join(field for field in query.split("&") if not _is_credential(*field.partition("=")[::2]))
    return f"{scheme}{separator}{login}{place}{'?' if kept else ''}{kept}"


class Redactor:
    """Finds secrets by their names and shapes, and from then on hides them wherever they turn up."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._signatures: deque[str] = deque(maxlen=_MOST_SIGNATURES)
        self._clean_series: set[str] = set()  # Names that hold no secret, so that `write()` need not look.
        self._command: list[str] = []
        self.read_process()

    def read_process(self) -> None:
        """Learn the secrets in the environment and the command line. Scripts set variables at any time."""
        values = ((name, os.environ.get(name, "")) for name in os.environ if names_a_secret(name))
        self._learn(value for name, value in values if is_secret_anywhere(name, value))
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
        """One that is known, has a well-known shape, or is a literal assigned to a telling name."""
        self.read_process()
        self.text(code)
        return self._without_known(code) != code or any(
            len(value) >= _SHORTEST and _is_set(value) and is_secret_anywhere(name, value)
            for name, value in _LITERAL.findall(code)
        )

    def value(self, name: str, value: Any) -> Any:
        """A config's value, of JSON's types, under its dotted name."""
        if isinstance(value, Mapping):
            return {key: self.value(f"{name}.{key}", item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            if len(value) == 2 and str(value[0]).lower() in ("authorization", "x-api-key"):  # An HTTP header.
                return [value[0], self.value(value[0], value[1])]
            return [self.value(name, item) for item in value]
        if isinstance(value, str | int) and _is_set(str(value)) and is_secret(name, str(value)):
            self._learn([str(value)] if is_secret_anywhere(name, str(value)) else [])
            return REDACTED
        return self.text(value) if isinstance(value, str) else value

    def arguments(self, arguments: Sequence[str]) -> list[str]:
        """Covers `--token X`, `--tokens X Y`, `--token=X`, yacs's `KEY X` and LazyConfig's `key=X`."""
        result: list[str] = []
        previous = flag = ""
        for argument in arguments:
            name, equals, value = argument.partition("=")
            if argument.startswith("-") or _CONFIG_KEY.fullmatch(argument):
                flag = ""
            if re.fullmatch(r"--?[\w.-]+|[A-Z][\w.]*", previous) and not argument.startswith("--"):
                result.append(self.value(previous, argument))
            elif names_a_secret(flag):
                result.append(self.value(flag, argument))
            elif equals and re.fullmatch(r"[\w.+-]+", name):
                result.append(f"{name}={self.value(name, value)}")
            else:
                result.append(self.text(argument))
            previous = argument
            flag = argument if _FLAG.fullmatch(argument) else flag
        return [self._without_known(argument) for argument in result]

    def text(self, text: str) -> str:
        """Hide what has a secret's shape, stands beside a secret's name, or has been met as a secret."""
        for pattern in (_URL_PASSWORD, _URL_TOKEN, _URL_QUERY, _WEBHOOK, _KNOWN_SHAPE, _BEARER):
            text = pattern.sub(self._hide, text)
        for secret in self._longest_first():
            if " " in secret:  # Beside its name, only the first word would go.
                text = text.replace(secret, REDACTED)
        return self._without_known(_without_named_secrets(text))

    def _without_known(self, text: str) -> str:
        """Hide only the secrets met so far."""
        for secret in self._longest_first():
            if secret in text and _ORDINARY.fullmatch(secret):
                text = re.sub(rf"(?<![\w/.-]){secret}(?![\w/-]|\.\w)", REDACTED, text)
            else:
                text = text.replace(secret, REDACTED)
        return text

    def _longest_first(self) -> list[str]:
        return sorted([*self._secrets, *self._signatures], key=len, reverse=True)

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def _hide(self, match: re.Match[str]) -> str:
        before, secret = match.groups()
        if match.re is _KNOWN_SHAPE and not _is_generated(secret):
            return match[0]
        if match.re is _URL_QUERY:
            self._signatures.extend(_forms_of(secret).difference(self._signatures))
        elif match.re is not _URL_TOKEN or len(secret) >= 20:  # A short one is a user's name.
            self._learn([secret])
        return before + REDACTED

    def _learn(self, values: Iterable[str]) -> None:
        for forms in map(_forms_of, values):
            if not forms <= self._secrets:
                self._secrets.update(forms)
                self._clean_series.clear()


def redact(text: str) -> str:
    """Return a text with its secrets hidden."""
    redactor.read_process()
    return redactor.text(text)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in([*value, *value.values()])
    elif isinstance(value, list | tuple) and not {int, float}.issuperset(map(type, value)):
        for item in value:
            yield from _texts_in(item)


def _without_named_secrets(text: str) -> str:
    """Hide the values in `name=value`, `name: value` and `'name', 'value'` whose names are telling."""
    parts, done = [], 0
    for name in _NAME.finditer(text):
        if name.end() > done and names_a_secret(name[1]) and (value := _VALUE.match(text, name.end())):
            group = value.lastindex or 0
            if _is_secret_in_text(name[1], value[group]):
                parts += [text[done : value.start(group)], REDACTED]
                done = value.end(group)
    return "".join([*parts, text[done:]])


def _is_secret_in_text(name: str, value: str) -> bool:
    is_scheme = value in ("Bearer", "Basic", "Token")
    is_prose = len(value) < _SHORTEST and not surely_names_a_secret(name)  # As in "token: cat".
    return _is_set(value) and not is_scheme and not is_prose and is_secret(name, value)


def _forms_of(secret: str) -> set[str]:
    """Return the texts by which a secret may show. There are none if it is too short to be told."""
    if len(secret) < _SHORTEST or not _is_set(secret):
        return set()
    # YAML, in which detectron2 logs the config, doubles quotes, folds long values and indents lines.
    whole = {secret, secret.replace("'", "''")}
    parts = {part for form in whole for part in form.split()}
    parts.add(secret.rpartition("/")[2])  # What is left of a URL's secret in a file's base name.
    return whole | {part for part in parts if len(part) >= _SHORTEST_PART}


def _is_credential(field: str, value: str) -> bool:
    """SQLAlchemy takes a whole connection string, password included, as `odbc_connect`."""
    return field == "odbc_connect" or is_secret(field, value) or (names_a_secret(field) and value.isdigit())


def _is_generated(token: str) -> bool:
    """Data sets and folders are called `hf_...` and `sk-...` too, but consist of words and numbers."""
    parts = re.findall(r"[^\W_]{14,}", token)
    words = r"(([A-Z]?[a-z]{3,}|[A-Z]{3,}|v)\d*)+"
    return not token.startswith(("hf_", "sk-")) or any(
        len(part) >= 24 or not re.fullmatch(words, part) for part in parts
    )


def _is_set(value: str) -> bool:
    return value.lower() not in _NOT_A_VALUE


def _redact_line(line: logging.LogRecord) -> bool:
    line.msg, line.args = redact(line.getMessage()), ()
    return True


redactor = Redactor()
logger.addFilter(_redact_line)
