"""`events.*`"""

import hashlib
import math
import struct
import time
import uuid
from collections import Counter

from .store import ApiError, endpoint, now

SCALAR = "training_stats_scalar"
SINGLE_VALUE = -(2**31)
_TYPES = {SCALAR, "training_stats_vector", "training_debug_image", "plot", "log"}
_LAST_VALUES_LIMIT = 2000
_RETURNED_SERIES = 4000  # Shared equally among a task's charts.


@endpoint("events.add_batch")
def add_batch(store, request):
    if not request:
        raise ApiError(17, "Batch request contains no items")
    if any(isinstance(event.get("value"), str) for event in request):
        raise ApiError(0, "unsupported operand type(s) for +: 'float' and 'str'", 500)
    errors, accepted = Counter(), []
    for event in request:
        task = store.tasks.get(event.get("task"))
        if event.get("type") not in _TYPES:
            errors[f"Invalid event type {event.get('type')}"] += 1
        elif task is None or task["status"] == "published":
            errors[f"Invalid task id {event.get('task')}"] += 1
        else:
            accepted.append({"timestamp": int(time.time() * 1000), "metric": "", "variant": "", **event})
    if not accepted:
        raise ApiError(131, "Events not added: " + ", ".join(f"{why}={n}" for why, n in errors.items()))
    indexed = [event for event in accepted if _indexable(event)]
    for event in indexed:
        store.events[event["task"]][event["type"], _id(event)] = event
    if lost := len(accepted) - len(indexed):
        raise ApiError(100, f"General data error: err={lost} document(s) failed to index.", 500)
    for event in accepted:
        _update_task(store.tasks[event["task"]], event)
    return {"added": len(accepted), "errors": sum(errors.values()), "errors_info": dict(errors)}


def _float32(value):
    return None if value is None else struct.unpack("<f", struct.pack("<f", value))[0]


def _indexable(event):
    if any(len(event[field].encode()) > 32766 for field in ("metric", "variant")):
        return False
    try:
        return math.isfinite(_float32(event.get("value") or 0))
    except OverflowError:
        return False


def _id(event):
    if event["type"] == "log":
        return uuid.uuid4().hex
    return "-".join(str(event[field]) for field in ("iter", "metric", "variant", "key") if field in event)


def _update_task(task, event):
    task.update(last_update=now(), last_iteration=max(task["last_iteration"], event.get("iter") or 0))
    if event["type"] != SCALAR or event.get("value") is None:
        return
    metric, variant = (hashlib.md5(event[field].encode()).hexdigest() for field in ("metric", "variant"))
    is_new = variant not in task["last_metrics"].get(metric, ())
    if is_new and sum(map(len, task["last_metrics"].values())) >= _LAST_VALUES_LIMIT:
        return
    value = event["value"]
    last = task["last_metrics"].setdefault(metric, {}).setdefault(variant, {})
    last.update(metric=event["metric"], variant=event["variant"], value=value)
    last["min_value"] = min(value, last.get("min_value", value))
    last["max_value"] = max(value, last.get("max_value", value))


def _events(store, task, type=None, order="iter"):
    store.get("task", task)
    events = [event for event in store.events[task].values() if type in (None, event["type"])]
    return sorted(events, key=lambda event: event.get(order, 0))


def _points(store, task):
    return [event for event in _events(store, task, SCALAR) if event["iter"] != SINGLE_VALUE]


@endpoint("events.get_task_events")
def get_task_events(store, request):
    """A page ends with a whole iteration. Like the server, it starts over after ending at iteration 0."""
    events = _events(store, request["task"], request.get("event_type"))
    after = float(request.get("scroll_id") or 0) or -math.inf
    rest = [event for event in events if event.get("iter", 0) > after]
    last = rest[: request.get("batch_size") or 500][-1].get("iter", 0) if rest else math.inf
    page = [event for event in rest if event.get("iter", 0) <= last]
    return {"events": page, "returned": len(page), "total": len(events), "scroll_id": str(last)}


@endpoint("events.scalar_metrics_iter_histogram")
def scalar_histogram(store, request):
    charts = {}
    for event in _points(store, request["task"]):
        empty = {"name": event["variant"], "x": [], "y": []}
        series = charts.setdefault(event["metric"], {}).setdefault(event["variant"], empty)
        series["x"].append(event["iter"])
        series["y"].append(_float32(event["value"]))
    most = _RETURNED_SERIES // max(len(charts), 1)
    return {title: dict(sorted(chart.items())[:most]) for title, chart in charts.items()}


@endpoint("events.scalar_metrics_iter_raw")
def scalar_raw(store, request):
    events = [e for e in _points(store, request["task"]) if e["metric"] == request["metric"]["metric"]]
    events = events[int(request.get("scroll_id") or 0) :]
    variants = {}
    for event in events:
        series = variants.setdefault(event["variant"], {"iter": [], "y": []})
        series["iter"].append(event["iter"])
        series["y"].append(event["value"])
    return {"variants": variants, "returned": len(events), "total": None, "scroll_id": str(2**62)}


@endpoint("events.get_task_single_value_metrics")
def single_values(store, request):
    found = {
        task: [event for event in _events(store, task, SCALAR) if event["iter"] == SINGLE_VALUE]
        for task in request["tasks"]
    }
    return {"tasks": [{"task": task, "values": values} for task, values in found.items() if values]}


@endpoint("events.get_task_plots")
def get_task_plots(store, request):
    series = {}
    for event in _events(store, request["task"], "plot"):
        series.setdefault((event["metric"], event["variant"]), []).append(event)
    plots = [event for events in series.values() for event in events[-(request.get("iters") or 1) :]]
    return {"plots": plots, "returned": len(plots), "total": len(plots), "scroll_id": None}


@endpoint("events.get_task_log")
def get_task_log(store, request):
    events = _events(store, request["task"], "log", order="timestamp")
    total = len(events)
    direction = -1 if request.get("navigate_earlier", True) else 1
    if (edge := request.get("from_timestamp")) is not None:
        events = [event for event in events if (event["timestamp"] - edge) * direction > 0]
    page = events[::direction][: request.get("batch_size") or 500]
    if order := request.get("order"):
        page = page[::direction][:: 1 if order == "asc" else -1]
    return {"events": page, "returned": len(page), "total": total}
