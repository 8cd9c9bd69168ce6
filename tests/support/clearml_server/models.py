"""`models.*`"""

from .store import ApiError, changed, endpoint, new_document, pick, select

_FIELDS = (
    *("name", "uri", "comment", "tags", "system_tags", "framework", "design", "labels"),
    *("project", "task", "parent", "metadata", "ready"),
)


def _fields(store, request):
    if request.get("task"):
        store.get("task", request["task"])
    if len(request.get("name", "any")) < 3:
        raise ApiError(800, "Data validation error: name=String value is too short")
    if any(label[:1] in ("", "$") for label in request.get("labels") or ()):
        raise ApiError(800, "Data validation error: labels=Invalid dictionary key name")
    fields = pick(request, _FIELDS) | changed()
    if "metadata" in fields:  # The server escapes these keys for its database, and returns them so.
        fields["metadata"] = {key.replace(".", "%2E"): item for key, item in fields["metadata"].items()}
    return fields


@endpoint("models.create")
def create(store, request):
    model = new_document(design={}, labels={}, ready=True, metadata={}, last_iteration=0, last_metrics={})
    store.models[model["id"]] = model | _fields(store, request)
    return {"id": model["id"], "created": True}


@endpoint("models.edit", "models.update")
def edit(store, request):
    model = store.get("model", request["model"])
    fields = _fields(store, request)
    model |= fields
    return {"updated": 1, "fields": fields | ({"ui_cache": {}} if "design" in fields else {})}


@endpoint("models.set_ready")
def set_ready(store, request):
    store.get("model", request["model"])["ready"] = True
    return {"updated": 1}


@endpoint("models.get_by_id")
def get_by_id(store, request):
    return {"model": store.get("model", request["model"])}


@endpoint("models.get_all")
def get_all(store, request):
    return {"models": select(store.models, request)}
