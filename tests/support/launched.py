"""A script in the shape of detectron2's tools, around the counting model."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time

import torch
from detectron2.engine import default_argument_parser
from detectron2.utils import comm

import d2_tracking
from tests.support.ranks import CountingTrainer, Numbers, at


def the_model_breaks():
    raise ValueError(f"the model broke on rank {comm.get_rank()}")


TROUBLES = {
    "raise": the_model_breaks,
    "exit": lambda: sys.exit(7),
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "block": lambda: time.sleep(1000),  # As in an NCCL collective, where no connection is seen to close.
}


def main(args):
    extra = [at(int(step), TROUBLES[what], int(rank)) for what, rank, step in args.trouble]
    extra.append(at(25, lambda: print("training is under way", flush=True)))
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    extra += [at(step, the_model_breaks, 1) for step in args.fail_attempts_at[attempt : attempt + 1]]
    extra += [d2_tracking.PreemptionHook()] if args.preemption else []
    writer = getattr(d2_tracking, args.writer) if args.writer else None
    writers = [lambda trainer: writer(trainer, project=args.project)] if writer else []
    data = torch.utils.data.DataLoader(Numbers(), num_workers=args.workers)
    trainer = CountingTrainer(args.output, extra, writers, data, max_iter=args.steps)
    note = {
        "rank": comm.get_rank(),
        "size": comm.get_world_size(),
        "local": [comm.get_local_rank(), comm.get_local_size()],
        "pid": os.getpid(),
        "jobs": comm.all_gather(os.environ.get("SLURM_JOB_ID")),
        "start method": multiprocessing.get_start_method(),
        "threads": torch.get_num_threads(),
    }
    with open(f"{args.output}/rank{comm.get_rank()}.json", "w") as file:
        json.dump(note, file)
    trainer.fit()


if __name__ == "__main__":
    parser = default_argument_parser()
    parser.add_argument("--output", default="out")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--worker-start-method")
    parser.add_argument("--writer")
    parser.add_argument("--project")
    parser.add_argument("--preemption", action="store_true")
    parser.add_argument("--track", action="store_true")
    parser.add_argument("--trouble", nargs=3, action="append", default=[], metavar=("WHAT", "RANK", "STEP"))
    parser.add_argument("--fail-attempts-at", nargs="*", type=int, default=[], metavar="STEP")
    args = parser.parse_args()
    print("calling launch", flush=True)
    with d2_tracking.track() if args.track else contextlib.nullcontext():
        d2_tracking.launch(
            main,
            args.num_gpus,
            args.num_machines,
            args.machine_rank,
            args.dist_url,
            (args,),
            worker_start_method=args.worker_start_method,
        )
    print("the caller's start method:", multiprocessing.get_start_method(allow_none=True))
