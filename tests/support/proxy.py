"""An HTTP proxy on loopback that makes the server behind it fail in chosen ways."""

import contextlib
import http.client
import select
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_HOP_HEADERS = {"connection", "content-length", "keep-alive", "transfer-encoding"}


class HeldRequest:
    def __init__(self, connection):
        self._connection = connection
        self.is_over = False  # True once it has been passed on, and the server has dealt with it.

    def is_awaited(self):
        """Whether its client still waits for the reply. One that gives up hangs up."""
        watcher = select.poll()
        watcher.register(self._connection, select.POLLRDHUP)
        return not watcher.poll(0)


class FaultyProxy:
    def __init__(self, upstream):
        self.upstream = urlsplit(upstream)
        self.requests = []  # The path of each request received.
        self.held = []  # A `HeldRequest` for each that the latest freeze has caught, oldest first.
        self.lost_replies = 0
        self.reject_credentials = False
        self.limited = []  # (when, the path) of each request that `limit` has turned away.
        self._limit = None
        self._lose = None
        self._holds = None
        self._thawed = threading.Event()
        self._server = None
        # Keeps the port ours while the proxy is down. It never listens, so connections are refused.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.up()

    def up(self):
        """End an outage or a freeze."""
        self._thawed.set()
        if self._server is None:
            self._server = _Server(("127.0.0.1", self.port), _Handler)
            self._server.proxy = self
            threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def down(self):
        if self._server is not None:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def freeze(self, matches=lambda path, body: True):
        """Accept matching requests, and pass none on until `up`."""
        self._holds, self.held = matches, []
        self._thawed.clear()

    def limit(self, matches, seconds=1):
        """Answer matching requests with HTTP 429, and say to wait this long. `limit(None)` ends that."""
        self._limit = matches and (matches, seconds)

    def lose_reply(self, matches):
        """Let the server commit the next matching request, then hang up on the client."""
        self._lose = matches

    def close(self):
        self._thawed.set()
        self.down()
        self._reservation.close()


class _Server(ThreadingHTTPServer):
    def server_bind(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        super().server_bind()


class _Handler(BaseHTTPRequestHandler):
    def _relay(self):
        proxy = self.server.proxy
        body = self._body()
        proxy.requests.append(self.path)
        if proxy._thawed.is_set() or not proxy._holds(self.path, body):
            return self._pass_on(body)
        request = HeldRequest(self.connection)
        proxy.held.append(request)
        proxy._thawed.wait()
        self._pass_on(body)
        request.is_over = True

    def _pass_on(self, body):
        proxy = self.server.proxy
        with contextlib.suppress(OSError, http.client.HTTPException):
            if proxy.reject_credentials:
                return self._reply(401, [], b"Unauthorized")
            if (limit := proxy._limit) and limit[0](self.path, body):
                proxy.limited.append((time.monotonic(), self.path))
                return self._reply(429, [("Retry-After", str(limit[1]))], b"Too Many Requests")
            secure = proxy.upstream.scheme == "https"
            server = (http.client.HTTPSConnection if secure else http.client.HTTPConnection)(
                proxy.upstream.netloc
            )
            with contextlib.closing(server):
                headers = {k: v for k, v in self.headers.items() if k.lower() not in _HOP_HEADERS | {"host"}}
                server.request(self.command, proxy.upstream.path.rstrip("/") + self.path, body, headers)
                reply = server.getresponse()
                content = reply.read()
            if proxy._lose and proxy._lose(self.path, body):
                proxy._lose = None
                proxy.lost_replies += 1
            else:
                self._reply(reply.status, reply.getheaders(), content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = _relay

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline() or b"0", 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _HOP_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass
