#!/usr/bin/env bash
# Track detectron2's own train_net.py, unchanged, on generated data. Arguments go to train_net.py.
set -euo pipefail
here=$(dirname "$0")
data=output/shapes

PYTHONPATH="$here/../Quickstart" python -c "import shapes; shapes.generate('$data')"
# conda-forge's detectron2 keeps tools/ beside the package, as a checkout does.
tools=$(python -c "import detectron2; print(detectron2.__path__[0])")/../tools

d2-tracking run --to tensorboard --project shapes \
    --coco my_train "$data/train.json" "$data/images" \
    --coco my_val "$data/val.json" "$data/images" \
    "$tools/train_net.py" --num-gpus 2 --config-file "$here/config.yaml" "$@"

d2-tracking status output/tools
