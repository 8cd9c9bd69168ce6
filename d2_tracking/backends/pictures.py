"""Draws histograms, precision-recall curves and confusion matrices for trackers that cannot chart them.

Import this module late, since matplotlib is slow to load and may be missing.
"""

import math
import warnings
from io import BytesIO
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from ..journal.records import Confusion, Curve, Histogram, PrecisionRecall
from . import display
from .base import Refused

_MOST_NAMED_CURVES = 10
_MOST_CURVES = 200
_MOST_CLASSES = 20
# Without the two `text` settings, a class called `$x$` would be typeset as a formula.
_STYLE = {"text.parse_math": False, "text.usetex": False, "font.size": 13, "axes.titlesize": 13}
if "text.parse_math" not in matplotlib.rcParams:
    raise ImportError(f"matplotlib {matplotlib.__version__} is too old for these pictures")


def draw(record: Histogram | PrecisionRecall | Confusion) -> bytes:
    """Return a picture of the record as a PNG. Raise `Refused` if its data cannot be drawn."""
    png = BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(6.4, 6.4), layout="constrained")
        title = display.confusion_title(record) if isinstance(record, Confusion) else record.name
        figure.suptitle(f"{_label(title, 56)}\niteration {record.iteration}")
        try:
            axes = figure.subplots()
            if isinstance(record, Histogram):
                _histogram(axes, record)
            elif isinstance(record, PrecisionRecall):
                _curves(axes, record.curves)
            else:
                _confusion(axes, record)
            figure.savefig(png, format="png", dpi=130)
        except (ValueError, ArithmeticError, IndexError) as error:
            raise Refused(f"a {record.kind} cannot be drawn: {error}") from None
    return png.getvalue()


def _label(text: str, longest: int = 24) -> str:
    one_line = " ".join(text.replace("\0", "").split())
    return display.shortened(one_line, longest)


def _short_count(count: int) -> str:
    """Write a count in at most four characters. A matrix of pixels has billions."""
    if count < 10_000:
        return str(count)
    return str(EngFormatter(places=0, sep="")(count))


def _histogram(axes: Any, record: Histogram) -> None:
    edges = display.bucket_edges(record)
    if not all(map(math.isfinite, edges)):
        raise ValueError("its range is not finite")
    # The outline keeps buckets of no width visible, as when all values are equal.
    axes.stairs(record.counts, edges, fill=True, facecolor="C0", edgecolor="C0", linewidth=1)
    axes.set(xlabel="value", ylabel="count")
    axes.locator_params(nbins=5)


def _curves(axes: Any, curves: list[Curve]) -> None:
    """Draw the curves of the most frequent classes in colour and with a legend, and the others in grey."""
    ranked = [curve for curve in curves if curve["positives"]]
    ranked.sort(key=lambda curve: -curve["positives"])
    lines = []
    for rank, curve in enumerate(ranked[:_MOST_CURVES]):
        points = display.curve_points(curve)
        recall = [point.recall for point in points]
        precision = [point.precision for point in points]
        if rank < _MOST_NAMED_CURVES:
            last_point = [-1] if points else []
            lines += axes.plot(recall, precision, linewidth=2, marker="o", markersize=4, markevery=last_point)
        else:
            axes.plot(recall, precision, color="0.8", linewidth=0.6, zorder=1)
    axes.set(xlabel="recall", ylabel="precision", xlim=(-0.01, 1.01), ylim=(-0.01, 1.02))
    axes.grid(alpha=0.3)
    if len(ranked) > len(lines):
        axes.set_title(f"named: the {len(lines)} most frequent of {len(ranked)}")
    if lines:
        # Texts are set afterwards, since `legend` drops a label that starts with an underscore.
        legend = axes.figure.legend(lines, ["-"] * len(lines), loc="outside lower center", ncols=2)
        for text, curve in zip(legend.get_texts(), ranked, strict=False):
            text.set_text(_label(curve["label"]))


def _confusion(axes: Any, record: Confusion) -> None:
    shown = list(range(len(record.labels)))
    *classes, last = shown  # The last class is always shown: for detections it is the background.
    if len(classes) > _MOST_CLASSES:
        shown = [*_most_frequent(classes, record.counts), last]
        axes.set_title("only the most frequent classes")
    all_shares = display.row_shares(record)
    shares = [[all_shares[true][predicted] for predicted in shown] for true in shown]
    cells = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.figure.colorbar(cells, label="share of the row", format=PercentFormatter(1), aspect=40, pad=0.02)
    size = min(14, 115 / len(shown))
    for y, true in enumerate(shown):
        for x, predicted in enumerate(shown):
            count = record.counts[true][predicted]
            if count:
                colour = "white" if shares[y][x] > 0.55 else "black"
                axes.text(x, y, _short_count(count), ha="center", va="center", color=colour, size=size)
    ticks = range(len(shown))
    labels = [_label(record.labels[index]) for index in shown]
    axes.set_xticks(ticks, labels, rotation=45, ha="right", rotation_mode="anchor", size=max(9, size))
    axes.set_yticks(ticks, labels, size=max(9, size))
    axes.set(xlabel="predicted", ylabel="true")


def _most_frequent(classes: list[int], counts: list[list[int]]) -> list[int]:
    """Return the most frequent classes, by row sum and then column sum. Empty ones are left out."""
    sums = {index: (sum(counts[index]), sum(row[index] for row in counts)) for index in classes}
    largest = sorted(classes, key=lambda index: sums[index], reverse=True)[:_MOST_CLASSES]
    return sorted(index for index in largest if any(sums[index]))
