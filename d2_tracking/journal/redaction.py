"""Keeping secrets out of the journal, and so off every tracker."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .secret_names import is_secret, is_secret_anywhere, names_a_secret

REDACTED = "<redacted>"
_SHORTEST = 6  # A shorter secret is hidden beside its name only: elsewhere it would match innocent text.
_SHORTEST_PART = 12

_NOT_A_VALUE = {"", "none", "null", "true", "false", REDACTED}

# A secret that is a plain word or number is hidden where it stands alone, and not in a name or a path.
_ORDINARY = re.compile(r"[A-Za-z][a-z]{,10}|\d{1,11}")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)([^\s/]+)(?=@)")
_URL_TOKEN = re.compile(r"(https?://)([^\s/:@]+)(?=@)")
_URL_QUERY = re.compile(r"([?&](?:key|sig|signature|x-(?:amz|goog)-signature)=)([^\s&'\"]+)", re.IGNORECASE)
_KNOWN_SHAPE = re.compile(
    r"(\b)((?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-)(?=[a-z_-]*[A-Z0-9])[\w-]{20,}|AKIA[0-9A-Z]{16})"
)
_BEARER = re.compile(r"(\bBearer |Authorization['\"]?: ['\"]?(?:Basic|Token) )([\w.~+/=-]{8,})")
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
        self._secrets: tuple[str, ...] = ()
        self.read_environment()

    def read_environment(self) -> None:
        values = ((name, os.environ.get(name, "")) for name in os.environ if names_a_secret(name))
        self._learn(value for name, value in values if is_secret_anywhere(name, value))

    def finds_secret_in(self, code: str) -> bool:
        """One that is known, has a well-known shape, or is a literal assigned to a telling name."""
        self.text(code)
        return self.known(code) != code or any(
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
        """Covers `--token X`, `--token=X`, yacs's `KEY X` and LazyConfig's `key=X`."""
        result: list[str] = []
        previous = ""
        for argument in arguments:
            name, equals, value = argument.partition("=")
            if re.fullmatch(r"--?[\w.-]+|[A-Z][\w.]*", previous) and not argument.startswith("--"):
                result.append(self.value(previous, argument))
            elif equals and re.fullmatch(r"[\w.+-]+", name):
                result.append(f"{name}={self.value(name, value)}")
            else:
                result.append(self.text(argument))
            previous = argument
        return [self.known(argument) for argument in result]

    def text(self, text: str) -> str:
        for pattern in (_URL_PASSWORD, _URL_TOKEN, _URL_QUERY, _KNOWN_SHAPE, _BEARER):
            text = pattern.sub(self._hide, text)
        for secret in self._secrets:
            if " " in secret:  # Beside its name, only the first word would go.
                text = text.replace(secret, REDACTED)
        for name in reversed(list(_NAME.finditer(text))):
            if names_a_secret(name[1]) and (value := _VALUE.match(text, name.end())):
                group = value.lastindex or 0
                is_scheme = value[group] in ("Bearer", "Basic", "Token")
                if _is_set(value[group]) and not is_scheme and is_secret(name[1], value[group]):
                    text = text[: value.start(group)] + REDACTED + text[value.end(group) :]
        return self.known(text)

    def known(self, text: str) -> str:
        """Hide only the secrets met so far."""
        for secret in self._secrets:
            if secret in text and _ORDINARY.fullmatch(secret):
                text = re.sub(rf"(?<![\w/.-]){secret}(?![\w/-]|\.\w)", REDACTED, text)
            else:
                text = text.replace(secret, REDACTED)
        return text

    def _hide(self, match: re.Match[str]) -> str:
        if match.re is _KNOWN_SHAPE and not _is_generated(match[2]):
            return match[0]
        if match.re is not _URL_TOKEN or len(match[2]) >= 20:  # A short one is a user's name.
            self._learn([match[2]])
        return match[1] + REDACTED

    def _learn(self, values: Iterable[str]) -> None:
        secrets = {value for value in values if len(value) >= _SHORTEST and _is_set(value)}
        # YAML, in which detectron2 logs the config, doubles quotes, folds long values and indents lines.
        secrets |= {value.replace("'", "''") for value in secrets}
        secrets |= {part for value in secrets for part in value.split() if len(part) >= _SHORTEST_PART}
        self._secrets = tuple(sorted(secrets.union(self._secrets), key=len, reverse=True))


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
