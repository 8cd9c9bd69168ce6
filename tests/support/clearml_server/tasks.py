"""`tasks.*`, but for changes of status."""

import copy

from .store import ApiError, changed, endpoint, new_document, now, pick, select

_FIELDS = (
    *("name", "type", "tags", "system_tags", "comment", "parent", "project"),
    *("hyperparams", "configuration", "runtime", "container"),
)
# An edit of these keeps the keys that it does not mention.
_MERGED = ("script", "execution", "models")
_OPEN_TO_UPDATE = ("name", "tags", "system_tags", "comment", "project")


def editable(store, request, force=None):
    """The task, if it is a draft, or with `force` if it has not ended."""
    task = store.get("task", request["task"])
    force = request.get("force") if force is None else force
    if task["status"] not in (("created", "queued", "in_progress") if force else ("created",)):
        raise ApiError(110, f"Invalid task status: expected=created, status={task['status']}")
    return task


def _apply(store, task, request):
    fields = pick(request, _FIELDS)
    if len(fields.get("name", "any").strip()) < 3:
        raise ApiError(800, "Data validation error: name=String value is too short")
    if "project" in fields:
        store.get("project", fields["project"])
    fields |= {name: task[name] | value for name, value in pick(request, _MERGED).items()}
    if "output_dest" in request:
        fields["output"] = {"destination": request["output_dest"]} if request["output_dest"] else {}
    fields |= changed()
    task |= fields
    return {"updated": 1, "fields": fields}


@endpoint("tasks.create")
def create(store, request):
    task = new_document(
        status="created",
        report_assets=[],
        output={},
        execution={"test_split": 0, "parameters": {}, "model_desc": {}, "model_labels": {}, "artifacts": []},
        script={"binary": "python", "repository": "", "entry_point": "", "requirements": {}},
        last_iteration=0,
        last_metrics={},
        unique_metrics=[],
        metric_stats={},
        hyperparams={},
        configuration={},
        runtime={},
        models={"input": [], "output": []},
        container={},
    )
    _apply(store, task, request)
    store.tasks[task["id"]] = task
    return {"id": task["id"]}


@endpoint("tasks.clone")
def clone(store, request):
    source = copy.deepcopy(store.get("task", request["task"]))
    source["execution"]["artifacts"] = [a for a in source["execution"]["artifacts"] if a["mode"] != "output"]
    changes = {
        "name": request.get("new_task_name") or source["name"],
        "project": request.get("new_task_project") or source.get("project"),
        "parent": request.get("new_task_parent") or source.get("parent") or source["id"],
        "system_tags": [tag for tag in source["system_tags"] if tag not in ("development", "archived")],
        "runtime": {},
        "models": {"input": source["models"]["input"]},
        "output_dest": source["output"].get("destination"),
    }
    return create(store, source | changes)


@endpoint("tasks.get_by_id")
def get_by_id(store, request):
    return {"task": store.get("task", request["task"])}


@endpoint("tasks.get_all", "tasks.get_all_ex")
def get_all(store, request):
    return {"tasks": select(store.tasks, request)}


@endpoint("tasks.edit")
def edit(store, request):
    # Unlike the narrower edits, this one reaches a task of any status when forced, even a published one.
    task = store.get("task", request["task"]) if request.get("force") else editable(store, request)
    return _apply(store, task, request)


@endpoint("tasks.update")
def update(store, request):
    return _apply(store, store.get("task", request["task"]), pick(request, _OPEN_TO_UPDATE))


@endpoint("tasks.set_requirements")
def set_requirements(store, request):
    store.get("task", request["task"])["script"]["requirements"] = request["requirements"]
    return {"updated": 1, "fields": {}}


@endpoint("tasks.edit_hyper_params")
def edit_hyper_params(store, request):
    items = _items(request, "hyperparams")
    only_properties = all(item["section"] == "properties" for item in items)
    task = store.get("task", request["task"]) if only_properties else editable(store, request)
    replace = request.get("replace_hyperparams")
    if replace == "all":
        task["hyperparams"] = {}
    elif replace == "section":
        task["hyperparams"] |= {item["section"]: {} for item in items}
    for item in items:
        task["hyperparams"].setdefault(item["section"], {})[item["name"]] = item
    return {"updated": 1}


@endpoint("tasks.get_hyper_params")
def get_hyper_params(store, request):
    def flat(id):
        sections = store.get("task", id)["hyperparams"].values()
        return [item for section in sections for item in section.values()]

    return {"params": [{"task": id, "hyperparams": flat(id)} for id in request["tasks"]]}


@endpoint("tasks.edit_configuration")
def edit_configuration(store, request):
    items = _items(request, "configuration")
    task = editable(store, request)
    if request.get("replace_configuration"):
        task["configuration"] = {}
    task["configuration"] |= {item["name"]: item for item in items}
    return {"updated": 1}


@endpoint("tasks.get_configurations")
def get_configurations(store, request):
    def named(id):
        held = store.get("task", id)["configuration"]
        return [item for name, item in held.items() if name in (request.get("names") or held)]

    return {"configurations": [{"task": id, "configuration": named(id)} for id in request["tasks"]]}


def _items(request, field):
    items = request.get(field)
    if not items or not all(item.get("name") and isinstance(item.get("value"), str) for item in items):
        raise ApiError(12, f"Validation error ({field} needs items with a name and a string value)")
    return items


@endpoint("tasks.add_or_update_artifacts")
def add_or_update_artifacts(store, request):
    execution = editable(store, request)["execution"]
    given = [{"mode": "output", "display_data": [], **artifact} for artifact in request["artifacts"]]
    execution["artifacts"] = list({a["key"]: a for a in execution["artifacts"] + given}.values())
    return {"updated": 1}


@endpoint("tasks.add_or_update_model")
def add_or_update_model(store, request):
    models = editable(store, request, force=True)["models"]
    others = [item for item in models[request["type"]] if item["name"] != request["name"]]
    item = {"name": request["name"], "model": request["model"], "updated": now()}
    models[request["type"]] = [*others, item]
    return {"updated": 1}


@endpoint("tasks.ping")
def ping(store, request):
    if task := store.tasks.get(request["task"]):
        task["last_update"] = now()
    return {}


@endpoint("tasks.delete")
def delete(store, request):
    task = store.get("task", request["task"])
    if task["status"] != "created" and not request.get("force"):
        raise ApiError(123, "Task cannot be deleted (due to status, use force=True)")
    del store.tasks[task["id"]]
    store.events.pop(task["id"], None)
    return {"deleted": True, "updated_children": 0, "updated_models": 0, "deleted_models": 0, "urls": None}
