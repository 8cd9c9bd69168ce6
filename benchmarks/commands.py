"""Timing a whole command."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from . import machine


@dataclass(frozen=True)
class Finished:
    seconds: float
    megabytes: float  # The most that its children held, if they were watched.
    stdout: str


def python(*arguments: object, env: Mapping[str, str] | None = None, watch: bool = False) -> Finished:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        began, megabytes = time.monotonic(), 0.0
        command = [sys.executable, *map(str, arguments)]
        process = psutil.Popen(command, env={**os.environ, **(env or {})}, stdout=stdout, stderr=stderr)
        try:
            children: list[psutil.Process] = []
            while process.poll() is None:
                with suppress(psutil.Error):
                    children = process.children() if watch and not children else children
                megabytes = max(megabytes, machine.resident_mb(children))
                time.sleep(0.03)
        finally:
            if process.poll() is None:
                process.kill()
        seconds = time.monotonic() - began
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(f"{command} failed:\n{stdout.read()}{stderr.read()}")
        return Finished(seconds, megabytes, stdout.read())


def sync(directory: Path, tracker: str, env: Mapping[str, str] | None = None) -> Finished:
    return python("-m", "d2_tracking", "sync", directory, "--to", tracker, env=env, watch=True)
