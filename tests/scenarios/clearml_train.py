"""A script like detectron2's train_net.py. Each rank leaves a note on the config that its model got.

$OPEN_TASK says where it opens a ClearML task: with `Task.init` at the "top" or under "main", or with
"init_clearml".
"""

import json
import os
import sys
from pathlib import Path

from detectron2.config import get_cfg
from detectron2.engine import DefaultTrainer, default_argument_parser, default_setup, launch
from detectron2.utils import comm

from tests.support import tiny
from tests.support.ports import free_url

OPEN_TASK = os.environ.get("OPEN_TASK")


def open_own_task():
    from clearml import Task

    return Task.init(project_name=os.environ["PROJECT"], task_name="my own")


if OPEN_TASK == "top":
    open_own_task()


class Trainer(DefaultTrainer):
    @classmethod
    def build_model(cls, cfg):
        note = {"SOLVER": cfg.SOLVER, "MINE": cfg.MINE, "frozen": cfg.is_frozen()}
        note["sdk"] = "clearml" in sys.modules
        Path(cfg.OUTPUT_DIR, f"rank{comm.get_rank()}.json").write_text(json.dumps(note))
        return super().build_model(cfg)


def main(args):
    tiny.register(args.data)
    cfg = get_cfg()
    cfg.merge_from_file(f"{args.data}/tiny.yaml")
    cfg.MINE = type(cfg)({"TOKEN": "", "NOTE": "plain", "FOLDER": os.getcwd()})
    cfg.DATASETS.TEST = ()
    cfg.merge_from_list(args.opts)
    cfg.freeze()
    if OPEN_TASK == "init_clearml":
        import d2_tracking

        task = d2_tracking.init_clearml(cfg, project=os.environ["PROJECT"])
        assert (task is not None) == comm.is_main_process()
    default_setup(cfg, args)
    if OPEN_TASK:
        from clearml import Logger

        Logger.current_logger().report_scalar("mine", f"rank {comm.get_rank()}", 1, 0)
        Logger.current_logger().flush(wait=True)
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    trainer.train()


if __name__ == "__main__":
    parser = default_argument_parser()
    parser.add_argument("--data")
    arguments = parser.parse_args()
    if OPEN_TASK == "main":
        open_own_task()
    launch(main, arguments.num_gpus, dist_url=free_url(), args=(arguments,))
