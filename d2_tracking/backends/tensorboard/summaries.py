"""Converts records to TensorBoard's `Summary.Value` messages, including the one behind the HParams tab."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_FLOAT, DT_STRING
from tensorboard.plugins.hparams import metadata as hparams_plugin
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.pr_curve import metadata as pr_curve_plugin
from tensorboard.plugins.text import metadata as text_plugin

from ...journal import records as r
from .. import display

Value = Summary.Value

_THRESHOLDS = 101
_WIDEST_MATRIX = 25
_MOST_CONFUSIONS = 100
_MOST_CELLS = 20_000  # TensorBoard renders about 10,000 a second, and fewer in a larger table.
# The characters that Markdown or HTML would interpret in a table's cell. An underscore within a word is safe.
_MARKUP = re.compile(r"[<>&|*`\[\]\\\n\r]|(?<![^\W_])_|_(?![^\W_])")

HPARAMS_SERIES = hparams_plugin.SESSION_START_INFO_TAG, "tensor"
_ENVIRONMENT = "run_environment."
_LONGEST_HPARAM = 500


def values(record: r.Record) -> Iterator[Any]:
    """Yield the summary values that show a record. The backend adds the log, images and hyperparameters."""
    match record:
        case r.Scalars():
            for name, value in record.values.items():
                yield Value(tag=name, simple_value=value)
        case r.Summary():
            for name, value in display.summary(record).items():
                yield Value(tag=f"summary/{name}", simple_value=value)
        case r.Histogram():
            yield _histogram(record)
        case r.Table():
            yield _markdown(record.name, _table(record))
        case r.Confusion():
            title = _cell(display.confusion_title(record))
            yield _markdown(record.name, f"{title}\n\n{_confusion(record)}")
        case r.PrecisionRecall():
            for curve in record.curves:
                yield _curve(f"{record.name}/{curve['label']}", curve)
        case r.Text():
            yield text(record.name, record.text)
        case r.End() if record.status != "completed" or record.reason:
            yield text("run/end", display.ending(record.status, record.reason))
        case r.Config():
            yield text("run/config", record.text)
        case r.Origin():
            yield text("run/origin", display.origin_text(record))


def rows_shown(table: r.Table) -> int:
    """Return how many of a table's rows fit within the limit on cells."""
    return min(len(table.rows), _MOST_CELLS // max(1, len(table.columns)))


def image(tag: str, encoded: bytes, width: int, height: int) -> Any:
    """Return a summary value for a PNG or a JPEG. TensorBoard tells them apart by their first bytes."""
    return Value(
        tag=tag, image={"width": width, "height": height, "colorspace": 3, "encoded_image_string": encoded}
    )


def text(tag: str, content: str) -> Any:
    """Return a summary value that shows plain text.

    TensorBoard reads text as Markdown, so the text goes in a code fence that is longer than any within it.
    """
    longest_run = max(map(len, re.findall("`+", content)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return _markdown(tag, f"{fence}\n{content.rstrip()}\n{fence}")


def _markdown(tag: str, markdown: str) -> Any:
    tensor = TensorProto(dtype=DT_STRING, string_val=[markdown.encode()], tensor_shape={"dim": [{"size": 1}]})
    return Value(tag=tag, tensor=tensor, metadata=text_plugin.create_summary_metadata(None, None))


def _histogram(record: r.Histogram) -> Any:
    histogram = {
        "min": record.minimum,
        "max": record.maximum,
        "num": sum(record.counts),
        "sum": record.sum,
        "sum_squares": record.sum_squares,
        "bucket_limit": record.edges,
        "bucket": record.counts,
    }
    return Value(tag=record.name, histo=histogram)


def _table(record: r.Table) -> str:
    """Return a table as Markdown, with a note if it is cut short."""
    table = display.table(record)
    shown = rows_shown(table)
    markdown = _markdown_table(table.columns, table.rows[:shown])
    if shown < len(table.rows):
        return f"The first {shown} of {len(table.rows)} rows:\n\n{markdown}"
    return markdown


def _markdown_table(columns: Sequence[str], rows: Iterable[Sequence[r.Cell]]) -> str:
    rule = ["---"] * len(columns)
    lines = [" | ".join(map(_cell, row)) for row in (columns, rule, *rows)]
    return "\n".join(f"| {line} |" for line in lines)


def _cell(cell: r.Cell) -> str:
    if cell is None:
        return "–"
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", str(cell))


def _confusion(record: r.Confusion) -> str:
    """Return a confusion matrix as a Markdown table, or its commonest mistakes if it is too wide."""
    labels = record.labels
    if len(labels) <= _WIDEST_MATRIX:
        rows: list[list[r.Cell]] = [[label, *row] for label, row in zip(labels, record.counts, strict=True)]
        return _markdown_table(["true ↓ predicted →", *labels], rows)
    cells = display.confusions(record)
    mistakes = [(count, true, predicted) for true, predicted, count in cells if true != predicted]
    shown = mistakes[:_MOST_CONFUSIONS]
    table = _markdown_table(["count", "true", "predicted"], shown)
    return f"The commonest {len(shown)} of {len(mistakes)} kinds of mistake:\n\n{table}"


def _curve(tag: str, curve: r.Curve) -> Any:
    """Return a curve as the PR plug-in wants it: TP, FP, TN, FN, precision and recall at even thresholds."""
    thresholds = [step / (_THRESHOLDS - 1) - 1e-9 for step in range(_THRESHOLDS)]
    indices = [bisect_left(curve["thresholds"], threshold) for threshold in thresholds]

    def resampled(counts: list[int]) -> list[int]:
        padded = [*counts, 0]  # Nothing is detected above the curve's highest threshold.
        return [padded[index] for index in indices]

    tp = resampled(curve["tp"])
    fp = resampled(curve["fp"])
    tn = [fp[0] - false for false in fp]
    fn = [curve["positives"] - true for true in tp]
    precision = [true / (true + false or math.nan) for true, false in zip(tp, fp, strict=True)]
    recall = [true / max(1, curve["positives"]) for true in tp]
    tensor = TensorProto(
        dtype=DT_FLOAT,
        float_val=[*tp, *fp, *tn, *fn, *precision, *recall],
        tensor_shape={"dim": [{"size": 6}, {"size": _THRESHOLDS}]},
    )
    metadata = pr_curve_plugin.create_summary_metadata(None, None, _THRESHOLDS)
    return Value(tag=tag, tensor=tensor, metadata=metadata)


def updated_hparams(earlier: Any | None, record: r.Config | r.Origin) -> Any | None:
    """Return the summary value for the HParams tab after a record, or None if the record changes nothing.

    `earlier` is the value so far. An `Origin` replaces the `run_environment` part, and a `Config` the rest.
    """
    content = earlier.metadata.plugin_data.content if earlier else b""
    before = HParamsPluginData.FromString(content).session_start_info
    data = HParamsPluginData.FromString(content)
    session = data.session_start_info
    for name in before.hparams:
        if name.startswith(_ENVIRONMENT) == isinstance(record, r.Origin):
            del session.hparams[name]
    if isinstance(record, r.Origin):
        hparams: dict[str, Any] = {_ENVIRONMENT + name: fact for name, fact in record.environment.items()}
    else:
        hparams = record.parameters
    for name, value in hparams.items():
        if isinstance(value, bool):
            session.hparams[name].bool_value = value
        elif isinstance(value, int | float):
            session.hparams[name].number_value = value
        else:
            session.hparams[name].string_value = display.shortened(str(value), _LONGEST_HPARAM)
    if dict(session.hparams) == dict(before.hparams):
        return None
    session.start_time_secs = session.start_time_secs or record.time
    metadata = hparams_plugin.create_summary_metadata(data)
    return Value(tag=HPARAMS_SERIES[0], tensor=hparams_plugin.NULL_TENSOR, metadata=metadata)
