"""A training that takes milliseconds, for agents and optimizers. Its AP is 9.75 plus SOLVER.GAMMA."""

import time

from detectron2.config import get_cfg
from detectron2.engine import default_argument_parser, default_setup
from detectron2.utils import comm

import d2_tracking
from tests.support import toy


def main(args):
    cfg = get_cfg()
    cfg.SOLVER.MAX_ITER = 40
    cfg.merge_from_list(args.opts)
    default_setup(cfg, args)
    print(f"rank {comm.get_rank()} of {comm.get_world_size()} runs in package {__package__!r}")
    arguments = {"max_iter": cfg.SOLVER.MAX_ITER, "offset": cfg.SOLVER.GAMMA}
    toy.ToyTrainer(cfg.OUTPUT_DIR, cfg=cfg, each_step=lambda _: time.sleep(0.02), **arguments).fit()


if __name__ == "__main__":
    parser = default_argument_parser()
    parser.add_argument("--project", required=True)
    args = parser.parse_args()
    with d2_tracking.track("clearml", project=args.project, name="baseline"):
        d2_tracking.launch(main, args.num_gpus, args=(args,))
