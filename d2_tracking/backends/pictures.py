"""Pictures of what a tracker has no chart for. Import this late: matplotlib is slow to load."""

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
# Without the first two, a class called `$x$` would be typeset as a formula.
_STYLE = {"text.parse_math": False, "text.usetex": False, "font.size": 13, "axes.titlesize": 13}
if "text.parse_math" not in matplotlib.rcParams:
    raise ImportError(f"matplotlib {matplotlib.__version__} is too old for these pictures")


def draw(record: Histogram | PrecisionRecall | Confusion) -> bytes:
    """As a PNG."""
    png = BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(6.4, 6.4), layout="constrained")
        title = display.confusion_title(record) if isinstance(record, Confusion) else record.name
        figure.suptitle(f"{_label(title, 56)}\niteration {record.iteration}")
        try:
            if isinstance(record, Histogram):
                _histogram(figure.subplots(), record)
            elif isinstance(record, PrecisionRecall):
                _curves(figure.subplots(), record.curves)
            else:
                _confusion(figure.subplots(), record)
            figure.savefig(png, format="png", dpi=130)
        except (ValueError, ArithmeticError, IndexError) as error:
            raise Refused(f"a {record.kind} cannot be drawn: {error}") from None
    return png.getvalue()


def _label(text: str, longest: int = 24) -> str:
    return display.shortened(" ".join(text.replace("\0", "").split()), longest)


def _short(count: int) -> str:
    """Write a count in at most four characters. A matrix of pixels has billions."""
    return str(count) if count < 10_000 else str(EngFormatter(places=0, sep="")(count))


def _histogram(axes: Any, record: Histogram) -> None:
    edges = display.bucket_edges(record)
    if not all(map(math.isfinite, edges)):
        raise ValueError("its range is not finite")
    # The outline keeps buckets of no width visible, as when all values are equal.
    axes.stairs(record.counts, edges, fill=True, facecolor="C0", edgecolor="C0", linewidth=1)
    axes.set(xlabel="value", ylabel="count")
    axes.locator_params(nbins=5)


def _curves(axes: Any, curves: list[Curve]) -> None:
    ranked = sorted((curve for curve in curves if curve["positives"]), key=lambda curve: -curve["positives"])
    lines = []
    for rank, curve in enumerate(ranked[:_MOST_CURVES]):
        points = display.curve_points(curve)
        recall = [point.recall for point in points]
        precision = [point.precision for point in points]
        if rank < _MOST_NAMED_CURVES:
            lines += axes.plot(
                recall, precision, linewidth=2, marker="o", markersize=4, markevery=[-1] * bool(points)
            )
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
    *classes, last = shown = list(range(len(record.labels)))
    if len(classes) > _MOST_CLASSES:
        sizes = [(sum(record.counts[at]), sum(row[at] for row in record.counts)) for at in classes]
        largest = sorted(classes, key=sizes.__getitem__, reverse=True)[:_MOST_CLASSES]
        shown = [*sorted(at for at in largest if any(sizes[at])), last]
        axes.set_title("only the most frequent classes")
    whole = display.row_shares(record)
    shares = [[whole[true][found] for found in shown] for true in shown]
    cells = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.figure.colorbar(cells, label="share of the row", format=PercentFormatter(1), aspect=40, pad=0.02)
    size = min(14, 115 / len(shown))
    for y, true in enumerate(shown):
        for x, found in enumerate(shown):
            if count := record.counts[true][found]:
                colour = "white" if shares[y][x] > 0.55 else "black"
                axes.text(x, y, _short(count), ha="center", va="center", color=colour, size=size)
    labels = [_label(record.labels[index]) for index in shown]
    axes.set_xticks(
        range(len(shown)), labels, rotation=45, ha="right", rotation_mode="anchor", size=max(9, size)
    )
    axes.set_yticks(range(len(shown)), labels, size=max(9, size))
    axes.set(xlabel="predicted", ylabel="true")
