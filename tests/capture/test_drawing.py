"""Drawing figures, whatever their numbers are."""

import math

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as masks

from d2_tracking.capture.drawing import MISTAKE, DrawnObject, Panel, draw_figures, sheet, stretched

BLACK = Image.new("RGB", (80, 60))
BITMAP = np.zeros((30, 40), np.uint8, order="F")
BITMAP[10:20, 20:30] = 1


@pytest.mark.parametrize(
    "mask",
    [BITMAP, BITMAP > 0, masks.encode(BITMAP), [[20, 10, 30, 10, 30, 20, 20, 20]]],
    ids=["bytes", "booleans", "RLE", "polygon"],
)
def test_each_form_of_a_mask_covers_the_same_place_of_a_scaled_image(mask):
    drawn = np.asarray(draw_figures(BLACK, 2, [DrawnObject([0, 0, 1, 1], 0, "", False, mask=mask)]))
    assert drawn[23:37, 43:57].all()
    assert not drawn[44:].any() and not drawn[:, 64:].any()


def test_a_mistake_is_drawn_over_a_figure_in_the_same_place():
    figures = [DrawnObject([5, 10, 30, 25], 0, "cat", is_marked) for is_marked in (True, False)]
    for order in (figures, figures[::-1]):
        assert draw_figures(BLACK, 2, order).getpixel((40, 50)) == MISTAKE


@pytest.mark.parametrize("far", [1e30, math.inf])
def test_a_box_is_cut_to_the_image(far):
    corners = DrawnObject([-far, math.nan, far, 10], 0, "", False).corners(2, BLACK.size)
    assert corners.tolist() == [[0, 0], [80, 0], [80, 20], [0, 20]]


def test_a_rotated_box_turns_counter_clockwise():
    top_left, top_right, *_ = DrawnObject([20, 15, 10, 4, 90], 0, "", False).corners(1, BLACK.size).round()
    assert (top_left.tolist(), top_right.tolist()) == ([18, 20], [18, 10])


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        ([-1, 0, 3, math.nan, math.inf, -math.inf], [0, 64, 255, 0, 255, 0]),
        ([7, 7], [0, 0]),
        ([math.nan], [0]),
    ],
)
def test_stretching_uses_the_range_of_the_finite_pixels(pixels, expected):
    assert stretched(np.array(pixels)).tolist() == expected


def test_a_sheet_has_room_for_the_largest_of_its_panels():
    panels = [Panel("", "", Image.new("RGB", size, "white")) for size in ((300, 100), (100, 200), (50, 50))]
    white = (np.asarray(sheet(panels, columns=2)) == 255).all(axis=2)
    assert white.sum() == 300 * 100 + 100 * 200 + 50 * 50
