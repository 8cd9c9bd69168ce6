"""The stand-in's data, its refusals, and the queries that every `get_all` shares."""

import re
import uuid
from collections import defaultdict
from datetime import datetime, timezone

USER = "__tests__"
COMPANY = "d" * 32
ENDPOINTS = {}

_NOT_FOUND = {"task": 101, "model": 201, "project": 401, "queue": 701}
_LIST_FILTERS = ("id", "project", "task", "status", "type", "parent", "tags", "system_tags", "uri")


class ApiError(Exception):
    def __init__(self, subcode, message, status=400):
        super().__init__(message)
        self.status = status
        self.subcode = subcode


class Store:
    def __init__(self):
        self.projects = {}
        self.tasks = {}
        self.models = {}
        self.queues = {}
        self.events = defaultdict(dict)  # {task: {(type, the server's event id): event}}
        self.files = {}

    def get(self, kind, id):
        try:
            return getattr(self, f"{kind}s")[id]
        except KeyError:
            raise ApiError(_NOT_FOUND[kind], f"Invalid {kind} id: id={id}") from None


def endpoint(*names):
    def register(function):
        ENDPOINTS.update(dict.fromkeys(names, function))
        return function

    return register


def now():
    return datetime.now(timezone.utc).isoformat()


def changed():
    return {"last_update": now(), "last_change": now(), "last_changed_by": USER}


def new_document(**fields):
    common = {"company": COMPANY, "user": USER, "created": now(), "tags": [], "system_tags": []}
    return {"id": uuid.uuid4().hex, **common, **fields}


def pick(request, names):
    return {name: request[name] for name in names if request.get(name) is not None}


def select(documents, request):
    found = [document for document in documents.values() if _matches(document, request)]
    for field in reversed(request.get("order_by") or []):
        found.sort(key=lambda d, f=field: _rank(_lookup(d, f.lstrip("-"))), reverse=field.startswith("-"))
    if size := request.get("page_size"):
        found = found[(request.get("page") or 0) * size :][:size]
    if fields := request.get("only_fields"):
        found = [_only(document, fields) for document in found]
    return found


def _rank(value):
    return value is not None, value if value is not None else 0


def _matches(document, request):
    if request.get("name") and not re.search(request["name"], document["name"], re.IGNORECASE):
        return False
    for field, wanted in request.items():
        if not (field in _LIST_FILTERS or field.startswith("runtime.")) or not wanted:
            continue
        wanted, held = _listed(wanted), _listed(_lookup(document, field))
        required = [value for value in wanted if not value.startswith("-")]
        if any(f"-{value}" in wanted for value in held) or (required and not set(required) & set(held)):
            return False
    return True


def _listed(value):
    return value if isinstance(value, list) else [value]


def _lookup(document, path):
    for part in path.split("."):
        document = document.get(part) if isinstance(document, dict) else None
    return document


def _only(document, fields):
    result = {}
    for path in fields:
        *parents, leaf = path.split(".")
        if isinstance(holder := _lookup(document, ".".join(parents)) if parents else document, dict):
            place = result
            for parent in parents:  # As in MongoDB, they are returned even if the last key is missing.
                place = place.setdefault(parent, {})
            place |= pick(holder, [leaf])
    return result
