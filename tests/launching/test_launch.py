import socket
from datetime import timedelta

import pytest
import torch.distributed as dist
from detectron2.engine import default_argument_parser

from d2_tracking import launch
from d2_tracking.capture import cluster
from d2_tracking.launching import rendezvous
from d2_tracking.launching.launch import named_output
from d2_tracking.launching.rendezvous import Address, addresses_of
from d2_tracking.ranks.exchange import SESSION
from tests.support.ranks import srun


def test_one_rank_runs_in_the_calling_process():
    calls = []
    launch(calls.append, 1, args=("here",))
    assert calls == ["here"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_gpus_per_machine": "2"}, "num_gpus_per_machine must be a whole number"),
        ({"num_machines": 2, "machine_rank": 2}, "machine_rank must be from 0 to 1"),
        ({"num_machines": 2, "dist_url": "auto"}, "give --dist-url"),
        ({"dist_url": "127.0.0.1:8686"}, "tcp://HOST:PORT"),
        ({"dist_url": "tcp://127.0.0.1:99999"}, "tcp://HOST:PORT"),
        ({"worker_start_method": "thread"}, "worker_start_method must be one of"),
    ],
)
def test_a_wrong_call_is_named_before_any_rank_starts(arguments, message):
    with pytest.raises(ValueError, match=message):
        launch(print, **{"num_gpus_per_machine": 2} | arguments)


def test_on_several_machines_a_taken_port_is_an_error():
    with socket.create_server(("", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"Port {port} is already in use.*--dist-url"):
            launch(print, 1, num_machines=2, dist_url=f"tcp://127.0.0.1:{port}")


def test_what_cannot_be_sent_to_the_ranks_is_named():
    with socket.socket() as held, pytest.raises(TypeError, match="cannot be sent.*socket"):
        launch(lambda: held, 2)


@pytest.mark.parametrize(
    "variables",
    [
        {"ENVIRONMENT": "BATCH"},
        {"SLURM_STEP_ID": "4294967290"},
        {"SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "1"},
    ],
)
def test_a_batch_script_or_an_interactive_shell_is_not_a_task(monkeypatch, variables):
    for name, value in {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", **variables}.items():
        monkeypatch.setenv(name, value)
    assert cluster.current_task() is None


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[07-09,12],cpu1", "gpu07"), ("a,b[1-2]", "a"), ("r[1,3]n[02-04]", "r1n02")]
)
def test_tasks_meet_on_the_first_node_despite_the_tools_default_url(monkeypatch, nodes, first):
    variables = {"PROCID": "3", "NTASKS": "4", "STEP_ID": "0", "STEP_NUM_NODES": "4", "STEP_NODELIST": nodes}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    task = cluster.current_task()
    assert addresses_of(task, Address("127.0.0.1", 1234)) == [Address(first, 1234)]
    assert addresses_of(task, Address("head", 1234)) == [Address("head", 1234)]


def test_the_tools_default_port_gives_way_to_ports_of_the_job_step_and_attempt(monkeypatch):
    def ports(rank=0, url=default_argument_parser().get_default("dist_url"), **more):  # noqa: B008
        with monkeypatch.context() as patch:
            for name, value in srun(rank, 2, **more).items():
                patch.setenv(name, str(value))
            return [address.port for address in addresses_of(cluster.current_task(), Address.parse(url))]

    assert ports() == ports(1) == ports(url="auto") and len(set(ports())) > 1
    others = [ports(job=8), ports(job=10007), ports(STEP_ID=1), ports(RESTART_COUNT=1)]
    assert len({each[0] for each in [ports(), *others]}) == 5
    monkeypatch.setenv("MASTER_PORT", "29501")
    assert ports() == [29501]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--resume OUTPUT_DIR a SEED 1 OUTPUT_DIR fold=2", "fold=2"),
        ("train.output_dir=runs/lr=1", "runs/lr=1"),
        ("--output-dir=c", "c"),
        ("--config-file output_dir.yaml SEED 1", ""),
    ],
)
def test_the_output_directory_is_found_on_a_command_line(words, named):
    assert named_output(words.split()) == named


def test_a_second_first_machine_is_refused_and_leaves_the_real_ones_store_alone(monkeypatch):
    """One machine cannot serve a port twice, so its own connection is led to the other store."""
    real, own = (dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False) for _ in range(2))
    real.set(SESSION, "the real one's")
    monkeypatch.setattr(rendezvous, "_serve", lambda address, timeout: real)
    with pytest.raises(OSError, match=r"Another machine hosts a job at gpu01:.* --machine-rank 0"):
        launch(print, 1, 2, 0, f"tcp://gpu01:{own.port}", timeout=timedelta(seconds=1))
    assert real.get(SESSION) == b"the real one's"
