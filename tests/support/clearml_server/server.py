"""The API server and the file server, over HTTP."""

import base64
import contextlib
import json
import re
import threading
import time
import uuid
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from . import events, models, projects, queues, statuses, tasks, workers  # noqa: F401 (they register endpoints)
from .store import COMPANY, ENDPOINTS, USER, ApiError, Store

ACCESS_KEY = "stand-in-access-key"
SECRET_KEY = "stand-in-secret-key"


class ClearMLServer:
    def __init__(self):
        self.store = Store()
        self.lock = threading.Lock()
        self.unknown_endpoints = []
        self.token = _token()
        self._servers = [self._serve(handler) for handler in (_Api, _Files)]
        self.api_url, self.files_url = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)

    def _serve(self, handler):
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        server.clearml = self
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server

    def stop_as_non_responsive(self, task):
        """Do now what the server's watchdog does after two silent hours."""
        with self.lock:
            statuses.stop_as_non_responsive(self.store.tasks[task])

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()


def _token():
    """A JWT. The SDK reads the server's version from it and does not check the signature."""
    claims = {
        "identity": {"user": USER, "company": COMPANY, "user_name": "tests", "role": "user"},
        "iat": int(time.time()),
        "exp": int(time.time()) + 30 * 86400,
        "api_version": "2.34",
        "server_version": "2.3.0",
        "feature_set": "basic",
    }
    parts = [json.dumps({"alg": "HS256", "typ": "JWT"}), json.dumps(claims), uuid.uuid4().hex]
    return ".".join(base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") for part in parts)


class _Handler(BaseHTTPRequestHandler):
    def _body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def _has_token(self):
        return self.headers.get("Authorization") == f"Bearer {self.server.clearml.token}"

    def _reply(self, status, content, type="application/json", **headers):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", type)
            self.send_header("Content-Length", str(len(content)))
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

    def log_message(self, *args):
        pass


class _Api(_Handler):
    def _answer(self):
        name = urlsplit(self.path).path.rpartition("/")[2]
        body = self._body()
        with self.server.clearml.lock:
            try:
                data, status, subcode, message = self._call(name, body), 200, 0, "OK"
            except ApiError as error:
                data, status, subcode, message = {}, error.status, error.subcode, str(error)
            meta = {
                "id": uuid.uuid4().hex,
                "trx": uuid.uuid4().hex,
                "endpoint": {"name": name, "requested_version": "2.34", "actual_version": "1.0"},
                "result_code": status,
                "result_subcode": subcode,
                "result_msg": message,
                "error_stack": None,
                "error_data": {},
            }
            content = json.dumps({"meta": meta, "data": data}).encode()
        self._reply(status, content)

    do_GET = do_POST = do_PUT = _answer

    def _call(self, name, body):
        clearml = self.server.clearml
        if name == "debug.ping":
            return {"msg": "ClearML server"}
        basic = "Basic " + base64.b64encode(f"{ACCESS_KEY}:{SECRET_KEY}".encode()).decode()
        if not self._has_token() and self.headers.get("Authorization") != basic:
            why = "Unauthorized (invalid credentials) (failed to locate provided credentials)"
            raise ApiError(22, why, 401)
        if name == "auth.login":
            return {"token": clearml.token}
        if name not in ENDPOINTS:
            clearml.unknown_endpoints.append(name)
            raise ApiError(0, f"Unable to find endpoint for name {name}", 404)
        if self.headers.get("Content-Type") == "application/json-lines":
            request = [json.loads(line) for line in body.splitlines() if line]
        else:
            request = json.loads(body or b"{}")
        return ENDPOINTS[name](clearml.store, request)


class _Files(_Handler):
    def do_POST(self):
        body = self._body()
        if urlsplit(self.path).path != "/":
            return self._reply(405, b"Method Not Allowed", "text/html")
        if not self._has_token():
            return self._reply(401, b"Unauthorized", "text/html")
        boundary = b"--" + self.headers.get_param("boundary").encode()
        files = {}
        for part in body.split(boundary)[1:-1]:
            head, _, content = part.partition(b"\r\n\r\n")
            files[re.search(r'; name="(.*?)"', head.decode())[1].lstrip("/")] = content[:-2]
        self.server.clearml.store.files.update(files)
        self._reply(200, json.dumps(list(files)).encode())

    def do_GET(self):
        content = self.server.clearml.store.files.get(unquote(urlsplit(self.path).path).lstrip("/"))
        if not self._has_token():
            self._reply(401, b"Unauthorized", "text/html")
        elif content is None:
            self._reply(404, b"Not Found", "text/html")
        elif (version := f'"{zlib.crc32(content)}"') == self.headers.get("If-None-Match"):
            self._reply(304, b"")
        else:
            self._reply(200, content, "application/octet-stream", ETag=version)

    do_HEAD = do_GET
