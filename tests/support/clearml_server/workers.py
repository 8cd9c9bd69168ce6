"""`workers.*`"""

from .store import endpoint


@endpoint("workers.register", "workers.unregister")
def register(store, request):
    return {}


@endpoint("workers.status_report")
def status_report(store, request):
    if request.get("task"):
        store.get("task", request["task"])["last_worker"] = request["worker"]
    return {}
