"""A script that knows nothing of tracking, and trains until it is stopped. Resumed, it ends soon."""

import os

from detectron2.engine import default_argument_parser, launch

from tests.support.ranks import FOREVER, CountingTrainer, at, last_checkpoint


def main(directory):
    is_resumed = os.path.exists(f"{directory}/last_checkpoint")
    end = last_checkpoint(directory)["iteration"] + 40 if is_resumed else FOREVER
    CountingTrainer(
        directory, [at(25, lambda: print("training is under way", flush=True))], max_iter=end
    ).fit()


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    launch(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args.opts[-1],))
