"""Keeping secrets out of the journal, and so off every tracker."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

REDACTED = "<redacted>"
_SHORTEST = 6  # A shorter secret is hidden beside its name only: elsewhere it would match innocent text.
_SHORTEST_PART = 12

_SECRET_ANYWHERE = {"secret", "secrets", "password", "passwd", "passphrase", "credential", "credentials"}
_SECRET_LAST = {"token", "apikey", "apitoken", "accesskey", "secretkey", "auth", "authorization", "webhook"}
_BEFORE_KEY = {
    *("api", "access", "account", "app", "auth", "client", "encryption", "license", "private", "signing"),
    *("clearml", "comet", "openai", "roboflow", "wandb"),
}
# Language and transformer models have tokens that are no secret.
_BEFORE_PLAIN_TOKEN = {"bos", "class", "cls", "end", "eos", "image", "mask", "pad", "sep", "start", "unk"}
# Anywhere in a name, as in API_KEYS, API_TOKEN_PROD and API_KEY.roboflow.
_SECRET_PAIR = re.compile(r"\b(api|access|auth|hf|private) ?(key|token)s?\b")
_NOT_A_VALUE = {"", "none", "null", "true", "false", REDACTED}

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


@lru_cache(4096)
def names_a_secret(name: str) -> bool:
    words = _words(name)
    before, last = ["", "", *words][-2:]
    if last in ("dir", "file", "path"):
        return False
    if _SECRET_PAIR.search(" ".join(words)):
        return True
    if last == "key":
        return before in _BEFORE_KEY or not _SECRET_ANYWHERE.isdisjoint(words)
    if last == "token":
        return before not in _BEFORE_PLAIN_TOKEN
    return last in _SECRET_LAST or not _SECRET_ANYWHERE.isdisjoint(words)


def without_credentials(url: str) -> str:
    """The URL stays usable, which it would not with a placeholder in it. ssh needs its user's name."""
    scheme, separator, rest = url.partition("://")
    host, slash, rest = rest.partition("/")
    user, at, host = host.rpartition("@")
    login = user.partition(":")[0] + at if scheme == "ssh" else ""
    place, _, query = f"{host}{slash}{rest}".partition("?")
    # SQLAlchemy takes a whole connection string, password included, as `odbc_connect`.
    kept = "&".join(
        field
        for field in query.split("&")
        if not names_a_secret(name := field.partition("=")[0]) and name != "odbc_connect"
    )
    return f"{scheme}{separator}{login}{place}{'?' if kept else ''}{kept}"


class Redactor:
    """Finds secrets by their names and shapes, and from then on hides them wherever they turn up."""

    def __init__(self) -> None:
        self._secrets: tuple[str, ...] = ()
        self.read_environment()

    def read_environment(self) -> None:
        self._learn(os.environ.get(name, "") for name in os.environ if names_a_secret(name))

    def finds_secret_in(self, code: str) -> bool:
        """One that is known, has a well-known shape, or is a literal assigned to a telling name."""
        self.text(code)
        return self.known(code) != code or any(
            names_a_secret(name) and len(value) >= _SHORTEST and _is_set(value) and not _is_word(name, value)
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
        is_pin = type(value) is int and len(str(value)) >= _SHORTEST
        if (isinstance(value, str) or is_pin) and names_a_secret(name) and _is_set(str(value)):
            self._learn([] if _is_word(name, str(value)) else [str(value)])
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
                if _is_set(value[group]) and not re.fullmatch(
                    r"\d{1,5}|\d*\.\d+(e-?\d+)?|Bearer|Basic|Token", value[group]
                ):
                    text = text[: value.start(group)] + REDACTED + text[value.end(group) :]
        return self.known(text)

    def known(self, text: str) -> str:
        """Hide only the secrets met so far."""
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        return text

    def _hide(self, match: re.Match[str]) -> str:
        if match.re is not _URL_TOKEN or len(match[2]) >= 20:  # A short one is a user's name.
            self._learn([match[2]])
        return match[1] + REDACTED

    def _learn(self, values: Iterable[str]) -> None:
        secrets = {value for value in values if len(value) >= _SHORTEST and _is_set(value)}
        # YAML, in which detectron2 logs the config, doubles quotes, folds long values and indents lines.
        secrets |= {value.replace("'", "''") for value in secrets}
        secrets |= {part for value in secrets for part in value.split() if len(part) >= _SHORTEST_PART}
        self._secrets = tuple(sorted(secrets.union(self._secrets), key=len, reverse=True))


def _is_word(name: str, value: str) -> bool:
    """A model's INIT_TOKEN may be "person", which must not vanish from class names and paths."""
    words = _words(name.rpartition(".")[2])
    is_plain = words[1:][-1:] == ["token"] and {*_BEFORE_KEY, *_SECRET_ANYWHERE, "hf"}.isdisjoint(words)
    return is_plain and bool(re.fullmatch(r"[a-z]{1,11}", value))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _is_set(value: str) -> bool:
    return value.lower() not in _NOT_A_VALUE
