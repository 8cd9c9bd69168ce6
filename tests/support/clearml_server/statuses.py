"""The `tasks.*` calls that change a status."""

from .store import ApiError, changed, endpoint, now

_MAY_BECOME = {
    "created": {"queued", "in_progress"},
    "queued": {"created", "in_progress", "stopped"},
    "in_progress": {"created", "stopped", "failed", "completed"},
    "stopped": {"created", "queued", "in_progress", "failed", "completed", "closed", "published"},
    "failed": {"created", "queued", "stopped", "published"},
    "completed": {"created", "in_progress", "published"},
    "closed": {"created", "stopped", "failed", "published"},
    "published": set(),
}


def change(store, request, status, **more):
    task = store.get("task", request["task"])
    if not request.get("force") and status not in _MAY_BECOME[task["status"]] | {task["status"]}:
        detail = f"current_status={task['status']}, new_status={status}"
        raise ApiError(110, f"Invalid task status (Invalid status change): {detail}")
    fields = {
        "status": status,
        "status_reason": request.get("status_reason") or "",
        "status_message": request.get("status_message") or "",
        "status_changed": now(),
        **changed(),
        **more,
    }
    task |= fields
    return {"updated": 1, "fields": fields}


def stop_as_non_responsive(task):
    if task["status"] == "in_progress":
        why = "Forced stop (non-responsive)"
        task.update(status="stopped", status_reason=why, status_message=why, status_changed=now())


@endpoint("tasks.started")
def started(store, request):
    task = store.tasks.get(request["task"])
    if task is None:
        raise ApiError(10, "Invalid object id: task=None")
    more = {} if task["status"] == "in_progress" else {"started": now()}
    reply = change(store, request, "in_progress", **more)
    task.pop("completed", None)
    return reply | {"started": 1}


@endpoint("tasks.completed")
def completed(store, request):
    return change(store, request, "completed", completed=now()) | {"published": 0}


@endpoint("tasks.failed")
def failed(store, request):
    return change(store, request, "failed", completed=now())


@endpoint("tasks.stopped")
def stopped(store, request):
    return change(store, request, "stopped", completed=now())


@endpoint("tasks.stop")
def stop(store, request):
    """The UI's Abort. A task that a worker runs is only asked to stop."""
    task = store.get("task", request["task"])
    if task.get("last_worker") and "development" not in task["system_tags"] and task["status"] != "queued":
        return change(store, request | {"status_message": "stopping"}, task["status"])
    return change(store, request | {"status_message": "Stopped by tests"}, "stopped")


@endpoint("tasks.publish")
def publish(store, request):
    output = store.get("task", request["task"])["output"]
    return change(store, request, "published", published=now(), output=output)


@endpoint("tasks.reset")
def reset(store, request):
    request = request | {"status_reason": "reset", "status_message": "reset"}
    reply = change(store, request, "created", last_iteration=0, last_metrics={})
    store.events.pop(request["task"], None)
    return reply
