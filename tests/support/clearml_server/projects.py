"""`projects.*`"""

from .store import ApiError, endpoint, new_document, now, pick, select


@endpoint("projects.create")
def create(store, request):
    parts = [part.strip() for part in request["name"].split("/") if part]
    if not parts or any(len(part) < 3 for part in parts):
        raise ApiError(12, "Validation error (Project name cannot be blank)")
    by_name = {project["name"]: project for project in store.projects.values()}
    if "/".join(parts) in by_name:
        raise ApiError(801, "Value combination already exists (project with the same name already exists)")
    path = []
    for depth, part in enumerate(parts, 1):
        name = "/".join(parts[:depth])
        project = by_name.get(name) or new_document(
            name=name,
            basename=part,
            description=request.get("description", ""),
            last_update=now(),
            featured=9999,
            path=list(path),
            **({"parent": path[-1]} if path else {}),
        )
        store.projects[project["id"]] = project
        path.append(project["id"])
    return {"id": path[-1]}


@endpoint("projects.update")
def update(store, request):
    fields = pick(request, ("description", "default_output_destination"))
    store.get("project", request["project"]).update(fields)
    return {"updated": 1, "fields": fields}


@endpoint("projects.get_all")
def get_all(store, request):
    return {"projects": select(store.projects, request)}


@endpoint("projects.get_by_id")
def get_by_id(store, request):
    return {"project": store.get("project", request["project"])}
