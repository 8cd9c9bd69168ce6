"""What a run records of where it ran. The GPUs and NVML are stand-ins."""

import os
import platform
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pynvml
import pytest
import torch
from detectron2.utils import comm

from d2_tracking import track
from d2_tracking.capture import cluster
from d2_tracking.capture.machine import GpuReadings, describe_environment, gpu_identities, gpus_in_use
from tests.support import scripts
from tests.support.in_process import new_process

UUIDS = [f"{letter * 8}-0000-0000-0000-000000000000" for letter in "abcd"]


def test_a_run_records_its_versions_and_its_scheduler_job(in_process, monkeypatch):
    for name, value in {"JOB_ID": 52, "ARRAY_JOB_ID": 50, "ARRAY_TASK_ID": 0, "RESTART_COUNT": 3}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with track():
        scripts.plain_loop()
    assert scripts.environment() == {
        **{"hosts": socket.gethostname(), "ranks": "1", "gpus": "none", "cuda": torch.version.cuda or "none"},
        **{"python": platform.python_version(), "torch": torch.__version__, "detectron2": "0.6"},
        **{"scheduler": "SLURM", "scheduler_job": "52", "array_job": "50", "array_index": "0"},
        "restart_count": "3",
    }


@pytest.mark.parametrize(
    ("attempts", "runs"),
    [
        ([(9, 0, "fails"), (9, 1, "fails"), (9, 2, "ends")], 1),
        ([(8, 0, "fails"), (9, 1, "ends")], 2),  # Another job's.
        ([(9, 0, "ends"), (9, 1, "ends")], 2),
        ([(9, 1, "fails"), (9, 1, "ends")], 2),  # The script itself tries again.
        ([(9, 0, "ends"), (9, 0, "fails"), (9, 1, "ends")], 3),
    ],
)
def test_a_restart_with_no_checkpoint_takes_up_the_run_that_it_left(in_process, monkeypatch, attempts, runs):
    for job, restarts, fate in attempts:
        new_process()
        monkeypatch.setenv("SLURM_JOB_ID", str(job))
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        with suppress(KeyError), track():
            stop, each_step = (60, scripts.raising(50, KeyError())) if fate == "fails" else (20, None)
            scripts.plain_loop(stop=stop, each_step=each_step, saves=False)
    assert len(scripts.runs()) == runs
    assert (scripts.runs()[-1].status, scripts.iterations(scripts.runs()[-1])) == ("completed", [19])


@pytest.mark.parametrize(
    ("attempts", "runs"),
    [
        ([("a", 10), ("a", 11)], 1),
        ([("a", 10), ("a", 10)], 2),  # The script itself tries again.
        ([("a", 10), ("b", 11)], 2),  # The batch script calls torchrun again.
    ],
)
def test_torchrun_does_not_count_a_restart_for_another_machines_failure(
    in_process, monkeypatch, attempts, runs
):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    monkeypatch.setenv("SLURM_JOB_ID", "9")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    for agent, worker in attempts:
        new_process()
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"logs/{agent}/attempt_0/0/error.json")
        monkeypatch.setattr(cluster, "_torchrun_worker", partial(int, worker))
        with suppress(KeyError), track():
            scripts.plain_loop(stop=60, each_step=scripts.raising(50, KeyError()), saves=False)
    assert len(scripts.runs()) == runs


def test_torchruns_worker_is_the_same_for_all_that_it_starts():
    ask = "from d2_tracking.capture import cluster; print(cluster.attempt()['torchrun_worker'])"
    shell = ["sh", "-c", '"$0" -c "$1"; echo $$', sys.executable, ask]
    env = os.environ | {"TORCHELASTIC_ERROR_FILE": "logs/a/attempt_0/0/error.json"}
    found, worker = subprocess.check_output(shell, env=env).split()
    assert found == worker


@pytest.fixture
def machine(monkeypatch):
    """Four GPUs. The first has fallen off the bus, and the job sees the last, then the second."""
    state = SimpleNamespace(tells_uuid=True, holding=[0], ranks=1, broken=set())

    def properties(device):
        return SimpleNamespace(name="A100", **({"uuid": UUIDS[[3, 1][device]]} if state.tells_uuid else {}))

    def reading(name, value):
        def read(gpu, *arguments):
            if gpu == 0 or (gpu, name) in state.broken:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            return value(gpu)

        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", read)

    reading("HandleByIndex", int)
    reading("UUID", lambda gpu: f"GPU-{UUIDS[gpu]}")
    reading("UtilizationRates", lambda gpu: SimpleNamespace(gpu=10 * gpu))
    reading("MemoryInfo", lambda gpu: SimpleNamespace(used=gpu * 1e9))
    reading("Temperature", lambda gpu: 60)
    reading("PowerUsage", lambda gpu: 250_000)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: device in state.holding)
    monkeypatch.setattr(comm, "_LOCAL_PROCESS_GROUP", object())
    monkeypatch.setattr(comm, "get_local_size", lambda: state.ranks)
    return state


def readings():
    return GpuReadings(gpu_identities(gpus_in_use()))


@pytest.mark.parametrize("visible", [None, "3,1", "GPU-dddd, GPU-bbbbbbbb-0000"])
@pytest.mark.parametrize(("ranks", "holding", "own"), [(1, [1], [1]), (2, [0], [1, 3]), (1, [], [])])
def test_statistics_cover_the_jobs_own_gpus(machine, monkeypatch, visible, ranks, holding, own):
    machine.tells_uuid, machine.ranks, machine.holding = visible is None, ranks, holding
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "0,1")  # Under a cgroup, that is no guide.
    found = {name: value for name, value in readings().sample().items() if "utilization" in name}
    assert found == {f"gpu{index}/utilization_percent": 10 * index for index in own}
    assert describe_environment(["a"])["gpus"] == (f"{len(own)} x A100" if own else "none")


def test_a_reading_that_fails_costs_only_itself_and_only_while_it_does(machine):
    machine.ranks = 2
    reader = readings()
    whole = reader.sample()
    machine.broken.add((3, "PowerUsage"))
    assert whole.keys() - reader.sample().keys() == {"gpu3/power_watts"} and len(whole) == 8
    machine.broken.clear()
    assert reader.sample() == whole


def test_the_temperature_is_read_without_the_function_that_cuda_14_drops(machine, monkeypatch):
    monkeypatch.delattr(pynvml, "nvmlDeviceGetTemperature")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperatureV", lambda gpu, sensor: 71, raising=False)
    assert readings().sample()["gpu3/temperature_celsius"] == 71
