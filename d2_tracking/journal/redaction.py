"""Keeping secrets out of everything that we write, and so off every tracker.

The process has one `redactor`. Every record passes it on its way into the journal, and so does every line
that we log. Code that shortens, escapes or draws a text must call `redact` first, because a secret that was
cut or altered is no longer recognised.
"""

import logging
import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..util import logger
from .records import Record, Scalars
from .secret_names import is_secret, is_secret_anywhere, names_a_secret, surely_names_a_secret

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
        for name in filter(names_a_secret, os.environ):
            value = os.environ.get(name, "")
            if is_secret_anywhere(name, value):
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
            len(value) >= _SHORTEST and _is_set(value) and is_secret_anywhere(name, value)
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
        if isinstance(value, str | int) and _is_set(str(value)) and is_secret(name, str(value)):
            if is_secret_anywhere(name, str(value)):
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
            elif names_a_secret(flag):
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
        if name.end() <= done or not names_a_secret(name[1]):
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
    return _is_set(value) and not is_scheme and not is_prose and is_secret(name, value)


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
    return is_secret(name, value) or (names_a_secret(name) and value.isdigit())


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


redactor = Redactor()
logger.addFilter(_redact_line)
