"""Which chart a series is drawn in, and that no two series meet."""

import itertools

import pytest

from d2_tracking.backends.clearml import names

CHARTS = [
    ["total_loss", "loss_cls", "loss_box_reg_stage0"],
    ["validation/total_loss", "validation/loss_cls"],
    ["lr"],
    ["loss_scale"],
    ["eta_seconds"],
    ["time", "data_time"],
    ["bbox/AP", "bbox/AP50", "bbox/APs", "bbox/APr"],
    ["bbox/AP-cat", "bbox/AP-a/b", "bbox/AP-hair loss", "bbox/AP-x/AP-y"],
    ["segm/AP"],
    ["my-val/bbox/errors/dAP/class", "my-val/bbox/errors/dAP/missed"],
    ["my-val/bbox/errors/count/class", "my-val/bbox/errors/count/missed"],
    ["my-val/bbox/AP", "my-val/bbox/AP75"],
    ["my-val/bbox/AP-cat"],
    ["box_proposals/AR@100", "box_proposals/ARs@1000"],
    ["sem_seg/mIoU", "sem_seg/pACC"],
    ["sem_seg/IoU-road", "sem_seg/IoU-sky"],
    ["fast_rcnn/cls_accuracy", "fast_rcnn/false_negative"],
    ["rpn/num_pos_anchors", "rpn/num_neg_anchors"],
    ["machine/cpu_percent", "machine/disk_used_percent"],
    ["machine/memory_used_gb"],
    ["machine/gpu0/utilization_percent", "machine/gpu1/utilization_percent"],
    ["machine/gpu0/memory_used_gb", "machine/gpu1/memory_used_gb"],
    ["throughput/images_per_second"],
    ["mine/small"],
    ["mine/huge"],
]


def test_related_series_share_a_chart_and_others_do_not():
    charts = {}
    for name in itertools.chain(*CHARTS):
        charts.setdefault(names.scalar_place(name)[0], []).append(name)
    assert list(charts.values()) == CHARTS
    assert names.scalar_place("bbox/AP") == ("bbox", "AP")


@pytest.mark.parametrize("place", [names.scalar_place, names.image_place])
def test_every_short_name_keeps_its_ending_and_a_key_of_its_own(place):
    pieces = ["/", "-", "_", " ", "AP", "loss", "losses", "scores", "images", "rpn"]
    every = {"".join(parts) for length in range(5) for parts in itertools.product(pieces, repeat=length)}
    places = {name: place(name) for name in every}
    assert all("/".join(pair).endswith(name) for name, pair in places.items())
    for separator in "/-":  # As people read it, and as the server keys it.
        assert len({separator.join(pair) for pair in places.values()}) == len(every)
    assert len({names.file_name(name) for name in every}) == len(every)
