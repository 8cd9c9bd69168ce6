"""`python planted.py ARGUMENTS...` runs the stock tool `$TOOL` as it is, with `$FAULT` in rank 1's data.

The fault is in the sample of iteration `ITERATION`, if each rank takes one. The file `planted` gets the
names of the sample before it, and its own.
"""

import os
from pathlib import Path

import torch
from detectron2.data import DatasetMapper
from detectron2.modeling import GeneralizedRCNN
from detectron2.utils import comm

ITERATION = 7


def box(sample):
    """So that it is trained on at all, it is the only one."""
    sample["instances"] = sample["instances"][:1]
    sample["instances"].gt_boxes.tensor[0, 2] = float("nan")


def pixels(sample):
    sample["image"] = sample["image"].float()
    sample["image"][:, 20:30, 20:30] = float("nan")


def class_id(sample):
    sample["instances"].gt_classes[:] = 7


def memory(sample):
    sample["image"] = sample["image"].repeat(1, 3, 3)


def truncated(record):
    whole = Path(record["file_name"]).read_bytes()
    (copy := Path(Path(record["file_name"]).name).absolute()).write_bytes(whole[: len(whole) // 2])
    return record | {"file_name": str(copy)}


def plant(fault):
    make, map_record, preprocess = (
        DatasetMapper.__init__,
        DatasetMapper.__call__,
        GeneralizedRCNN.preprocess_image,
    )

    def make_mapper(mapper, *arguments, **options):
        make(mapper, *arguments, **options)
        mapper.names, mapper.is_faulty = [], mapper.is_train and comm.get_rank() == 1

    def call_mapper(mapper, record):
        mapper.names.append(Path(record["file_name"]).name)
        if not mapper.is_faulty or len(mapper.names) != ITERATION + 1:
            return map_record(mapper, record)
        Path("planted").write_text(" ".join(mapper.names[-2:]))
        if fault is truncated:
            return map_record(mapper, truncated(record))
        fault(sample := map_record(mapper, record))
        return sample

    def allocate(model, batch):
        """torch's own allocator refuses a large image."""
        if batch[0]["image"].shape[1] > 100:
            torch.empty(2**60, dtype=torch.uint8)
        return preprocess(model, batch)

    DatasetMapper.__init__, DatasetMapper.__call__ = make_mapper, call_mapper
    GeneralizedRCNN.preprocess_image = allocate


if __name__ in ("__main__", "__mp_main__"):
    if name := os.environ["FAULT"]:
        plant(globals()[name])
    exec(compile(Path(os.environ["TOOL"]).read_text(), os.environ["TOOL"], "exec"))
