"""`queues.*`, and putting a task into a queue."""

from . import statuses
from .store import endpoint, new_document, now, select


@endpoint("queues.create")
def create(store, request):
    queue = new_document(name=request["name"], entries=[])
    store.queues[queue["id"]] = queue
    return {"id": queue["id"]}


@endpoint("queues.get_all")
def get_all(store, request):
    return {"queues": select(store.queues, request)}


@endpoint("queues.get_by_id")
def get_by_id(store, request):
    return {"queue": store.get("queue", request["queue"])}


@endpoint("queues.get_next_task")
def get_next_task(store, request):
    entries = store.get("queue", request["queue"])["entries"]
    return {"entry": entries.pop(0)} if entries else {}


@endpoint("tasks.enqueue")
def enqueue(store, request):
    queue = store.get("queue", request["queue"])
    reply = statuses.change(store, request, "queued")
    store.tasks[request["task"]]["execution"]["queue"] = queue["id"]
    queue["entries"].append({"task": request["task"], "added": now()})
    return reply | {"queued": 1}
