"""The HTTP side: GraphQL, the file stream, and a file store."""

import base64
import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from .artifacts import ArtifactOperations
from .runs import ENTITY, RunOperations
from .store import Rejected, Store
from .sweeps import SweepOperations

API_KEY = "5" * 40
__all__ = ["API_KEY", "ENTITY", "WandbServer"]


class WandbServer(RunOperations, ArtifactOperations, SweepOperations):
    def __init__(self):
        self.store = Store()
        self.resuming = set()
        self.sweep = None
        self.unknown = []  # Requests that the stand-in could not answer.
        self.refuse_stream = False
        self.hides_history = False  # From d2_tracking's own query, as a server does that shows rows late.
        self.hides_project = False  # From that query too.
        self.account_flags = {}
        self._lock = threading.Lock()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.standin = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self._host = threading.local()
        self.upload_url = self.url  # Set it to a proxy's, and wandb-core's uploads go through that.
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def files_url(self):
        return self.upload_url if self._host.writing else self.url

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def answer(self, method, path, authorization, body):
        with self._lock:
            if method == "PUT":
                return self._put(path, body)
            if method == "GET":
                return self._get(path)
            if authorization != "Basic " + base64.b64encode(f"api:{API_KEY}".encode()).decode():
                raise Rejected(401, "user is not logged in")
            if path == "/graphql":
                return json.dumps({"data": self._graphql(json.loads(body))}).encode()
            if match := re.fullmatch("/files/(.+)/(.+)/(.+)/file_stream", path):
                run = self.store.find(*match.groups())
                if run is None or self.refuse_stream:
                    raise Rejected(400 if run else 404, "stream refused")
                return json.dumps(run.stream(json.loads(body))).encode()
            self.unknown.append(path)
            raise Rejected(404, path)

    def _graphql(self, request):
        query, variables = request["query"], request.get("variables") or {}
        kind, name = re.search(r"(query|mutation) (\w+)", query).groups()
        self._host.writing = kind == "mutation"
        if hasattr(self, name):
            return getattr(self, name)(query, variables)
        if name == "Progress" and self.hides_project:
            return {"project": None}
        if name == "Progress" and self.hides_history:
            answer = self.read_run(query, variables)
            if run := answer["project"]["run"]:
                run["historyTail"] = "[]"
            return answer
        if "run(name:" in query:
            return self.read_run(query, variables)
        self.unknown.append(query)
        raise Rejected(400, f"the stand-in does not know {name}")

    def _put(self, path, body):
        if path.startswith("/storage/"):
            _, _, run, name = path.split("/", 3)
            self.store.by_id(run).files[name] = body
        else:
            self.store.blobs[path] = body
        return b""

    def _get(self, path):
        if path.startswith("/storage/"):
            _, _, run, name = path.split("/", 3)
            content = self.store.by_id(run).files.get(name)
        elif path.startswith("/artifacts"):
            content = self.store.blobs.get("/artifacts/" + re.search("/([0-9a-f]{32})(/|$)", path)[1])
        else:
            content = self.store.blobs.get(path)
        if content is None:
            raise Rejected(404, path)
        return content


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # wandb-core uploads many files at once.


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            return  # The client was killed.
        path = unquote(urlsplit(self.path).path)
        try:
            status, content = (
                200,
                self.server.standin.answer(self.command, path, self.headers.get("Authorization"), body),
            )
        except Rejected as error:
            status, content = error.status, json.dumps({"errors": [{"message": str(error)}]}).encode()
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = _serve

    def log_message(self, *args):
        pass
