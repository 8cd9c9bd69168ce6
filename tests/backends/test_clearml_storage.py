"""Buckets that cannot be written, and a model's URL as a config's weights."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from detectron2.utils.file_io import PathHandler, PathManager

from d2_tracking.backends.base import Refused, Unavailable
from d2_tracking.backends.clearml import storage
from d2_tracking.journal import records as r
from d2_tracking.upstream.clearml_weights import allow_weights_of
from tests.support.trackers.clearml import IGNORE_SDK_WARNINGS

pytestmark = [IGNORE_SDK_WARNINGS, pytest.mark.slow]


@pytest.mark.parametrize(
    ("destination", "cause"), [("s3://cells", "Missing key"), ("gs://cells", "pip install")]
)
def test_missing_credentials_and_a_missing_driver_are_named(clearml, monkeypatch, destination, cause):
    monkeypatch.setitem(sys.modules, "google.cloud", None)
    backend = clearml.open(extra={"CLEARML_DEFAULT_OUTPUT_URI": destination})
    with pytest.raises(Unavailable, match=f"cannot write to {destination}: .*{cause}"):
        clearml.upload_checkpoint(backend, "model_final", b"")


def test_a_folder_that_cannot_be_made_is_named(clearml, tmp_path):
    (tmp_path / "file").touch()
    backend = clearml.open(extra={"CLEARML_DEFAULT_OUTPUT_URI": f"{tmp_path}/file"})
    with pytest.raises(Unavailable, match="cannot write to file://.*(Not a directory|File exists)"):
        clearml.upload_checkpoint(backend, "model_final", b"")


class DenyingBucket(BaseHTTPRequestHandler):
    def do_PUT(self):
        body = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
        self.send_response(403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


UPLOAD = """
import sys
from pathlib import Path
from d2_tracking.backends.clearml.storage import Storage
Storage(None).upload(Path(sys.argv[1]), sys.argv[2], "model.pth")
"""


@pytest.mark.parametrize(("has_boto3", "cause"), [(False, "(boto3) not found"), (True, "AccessDenied")])
def test_a_missing_boto3_and_a_denied_bucket_are_named(clearml, monkeypatch, has_boto3, cause):
    """In a process of its own, since the SDK reads the credentials of buckets only once."""
    if has_boto3:
        pytest.importorskip("boto3")
    code = UPLOAD if has_boto3 else f"import sys; sys.modules['boto3'] = None{UPLOAD}"
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with ThreadingHTTPServer(("127.0.0.1", 0), DenyingBucket) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host, file = f"127.0.0.1:{server.server_port}", clearml.tracker.config_file
        login = f'host: "{host}", key: "a", secret: "b", secure: false, multipart: false, region: "eu-west-1"'
        file.write_text(f"sdk.aws.s3.credentials: [{{{login}}}]")
        command = [sys.executable, "-c", code, file, f"s3://{host}/cells"]
        error = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
        server.shutdown()
    assert f"Unavailable: cannot write to s3://{host}/cells: " in error
    assert cause in error


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Reads a URL as a new job would whose config has it as its weights."""
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    handlers = PathManager._path_handlers

    def load(url):
        monkeypatch.setattr(PathManager, "_path_handlers", handlers.copy())
        allow_weights_of({"MODEL": {"WEIGHTS": url}})
        with PathManager.open(url, "rb") as file:
            return file.read()

    return load


@pytest.mark.parametrize("on_file_server", [True, False])
def test_a_models_url_gives_its_latest_weights(clearml, load, tmp_path, on_file_server):
    backend = clearml.open(extra={} if on_file_server else {"CLEARML_DEFAULT_OUTPUT_URI": f"{tmp_path}/a b"})
    for weights in (b"first", b"better"):
        clearml.upload_checkpoint(backend, "model_best", weights)
        url = clearml.tracker.output_models(backend.target.id)["model_best"]["uri"]
        assert [load(url), load(url)] == [weights, weights]


def test_a_model_that_cannot_be_had_is_an_error_with_the_cause(clearml, load, monkeypatch):
    path = f"cells/{'a' * 32}/models/model_final.pth"
    with pytest.raises(OSError, match="Cannot load the ClearML model .*HTTP 404"):
        load(f"{clearml.tracker.files_proxy.url}/{path}")
    with pytest.raises(OSError, match="not on the file server.*legacy_fileservers"):
        load(f"{clearml.tracker.files_proxy.url.replace('127.0.0.1', 'localhost')}/{path}")
    monkeypatch.setenv("CLEARML_API_SECRET_KEY", "wrong")
    with pytest.raises(OSError, match="rejected the credentials"):
        load(f"{clearml.tracker.files_proxy.url}/{path}")


def test_a_handler_of_the_script_keeps_its_bucket(monkeypatch):
    class Mine(PathHandler):
        def _get_local_path(self, path, **kwargs):
            return "mine"

    monkeypatch.setattr(PathManager, "_path_handlers", {"s3://": Mine()})
    allow_weights_of({"MODEL": {"WEIGHTS": (url := f"s3://cells/{'a' * 32}/models/model_final.pth")}})
    assert PathManager.get_local_path(url) == "mine"


def test_a_file_that_is_rewritten_in_place_during_its_upload_never_reaches_the_server(
    clearml, tmp_path, monkeypatch
):
    (file := tmp_path / "model_best.pth").write_bytes(b"a" * 100_000)
    read = storage._UnchangedFile.read

    def read_and_save(content, size):
        if content.tell():
            file.write_bytes(b"b" * 100_001)
        return read(content, size)

    monkeypatch.setattr(storage._UnchangedFile, "read", read_and_save)
    backend = clearml.open()
    checkpoint = r.Checkpoint(iteration=1, name="model_best", path=file.name, fingerprint="")
    with pytest.raises(Refused, match="rewritten"):
        backend.upload(r.Entry(1, 1, checkpoint), file)
    assert not clearml.tracker.models(backend.target.id)
