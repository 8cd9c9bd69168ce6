"""Records as TensorBoard's summary values, and the config and the machine as its HParams tab."""

import bisect
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_FLOAT, DT_STRING
from tensorboard.plugins.hparams import metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.pr_curve import metadata as pr_curve
from tensorboard.plugins.text import metadata as text_plugin

from ...journal import records as r
from ...journal.records import Config, Origin
from .. import display

Value = Summary.Value

_THRESHOLDS = 101
_WIDEST_MATRIX = 25
_MOST_CONFUSIONS = 100
_MOST_CELLS = 20_000  # TensorBoard renders about 10,000 a second, and fewer in a larger table.

HPARAMS_SERIES = metadata.SESSION_START_INFO_TAG, "tensor"
_ENVIRONMENT = "run_environment."
_LONGEST_HPARAM = 500


def values(record: r.Record) -> Iterator[Any]:
    match record:
        case r.Scalars():
            yield from (Value(tag=name, simple_value=value) for name, value in record.values.items())
        case r.Summary():
            yield from (Value(tag=f"summary/{k}", simple_value=v) for k, v in display.summary(record).items())
        case r.Histogram():
            histogram = {"min": record.minimum, "max": record.maximum, "num": sum(record.counts)}
            histogram |= {"sum": record.sum, "sum_squares": record.sum_squares}
            yield Value(
                tag=record.name, histo={**histogram, "bucket_limit": record.edges, "bucket": record.counts}
            )
        case r.Table():
            shown, most = display.table(record), rows_shown(record)
            note = f"The first {most} of {len(shown.rows)} rows:\n\n" if most < len(shown.rows) else ""
            yield text(record.name, note + _table(shown.columns, shown.rows[:most]))
        case r.Confusion():
            yield text(record.name, f"{_cell(display.confusion_title(record))}\n\n{_confusion(record)}")
        case r.PrecisionRecall():
            yield from (_curve(f"{record.name}/{curve['label']}", curve) for curve in record.curves)
        case r.Text():
            yield text(record.name, verbatim(record.text))
        case r.End() if record.status != "completed" or record.reason:
            yield text("run/end", verbatim(display.ending(record.status, record.reason)))
        case r.Config():
            yield text("run/config", verbatim(record.text))
        case r.Origin():
            facts = {"command": shlex.join(record.command), "directory": record.cwd}
            facts |= {"repository": record.repository, "branch": record.branch, "commit": record.commit}
            facts |= record.environment
            yield text(
                "run/origin", verbatim("\n".join(f"{key}: {fact}" for key, fact in facts.items() if fact))
            )


def rows_shown(table: r.Table) -> int:
    return min(len(table.rows), _MOST_CELLS // max(1, len(table.columns)))


def image(tag: str, png: bytes, width: int, height: int) -> Any:
    return Value(
        tag=tag, image={"width": width, "height": height, "colorspace": 3, "encoded_image_string": png}
    )


def text(tag: str, markdown: str) -> Any:
    tensor = TensorProto(dtype=DT_STRING, string_val=[markdown.encode()], tensor_shape={"dim": [{"size": 1}]})
    return Value(tag=tag, tensor=tensor, metadata=text_plugin.create_summary_metadata(None, None))


def verbatim(content: str) -> str:
    """TensorBoard reads text as Markdown. A code fence longer than any in the text keeps it as it is."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", content)), default=0))
    return f"{fence}\n{content.rstrip()}\n{fence}"


def _table(columns: Sequence[str], rows: Iterable[Sequence[r.Cell]]) -> str:
    lines = [[_cell(name) for name in columns], ["---"] * len(columns), *([*map(_cell, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(cell: r.Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:.15g}"
    escaped = re.sub(
        r"[<>&|*`\[\]\\\n\r]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"&#{ord(found[0])};", str(cell)
    )
    return "–" if cell is None else escaped


def _confusion(record: r.Confusion) -> str:
    labels = record.labels
    if len(labels) <= _WIDEST_MATRIX:
        rows: list[list[r.Cell]] = [[label, *row] for label, row in zip(labels, record.counts, strict=True)]
        return _table(["true ↓ predicted →", *labels], rows)
    cells = display.confusions(record)
    mistakes = [(count, true, predicted) for true, predicted, count in cells if true != predicted]
    shown = mistakes[:_MOST_CONFUSIONS]
    note = f"The commonest {len(shown)} of {len(mistakes)} kinds of mistake:"
    return f"{note}\n\n{_table(['count', 'true', 'predicted'], shown)}"


def _curve(tag: str, curve: r.Curve) -> Any:
    """The plug-in wants six rows (TP, FP, TN, FN, precision, recall) at evenly spaced thresholds."""
    places = [
        bisect.bisect_left(curve["thresholds"], i / (_THRESHOLDS - 1) - 1e-9) for i in range(_THRESHOLDS)
    ]
    tp, fp = ([(*counts, 0)[place] for place in places] for counts in (curve["tp"], curve["fp"]))
    positives = curve["positives"]
    rows: list[Sequence[float]] = [
        tp,
        fp,
        [fp[0] - false for false in fp],
        [positives - true for true in tp],
        [true / max(1, true + false) for true, false in zip(tp, fp, strict=True)],
        [true / max(1, positives) for true in tp],
    ]
    shape = {"dim": [{"size": len(rows)}, {"size": _THRESHOLDS}]}
    tensor = TensorProto(dtype=DT_FLOAT, float_val=[x for row in rows for x in row], tensor_shape=shape)
    return Value(tag=tag, tensor=tensor, metadata=pr_curve.create_summary_metadata(None, None, _THRESHOLDS))


def updated_hparams(earlier: Any | None, record: Config | Origin) -> Any | None:
    """Return the run's summary value with the record's part replaced, or None if that changes nothing."""
    before = HParamsPluginData.FromString(earlier.metadata.plugin_data.content if earlier else b"")
    data = HParamsPluginData()
    data.CopyFrom(before)
    session, is_origin = data.session_start_info, isinstance(record, Origin)
    for name in list(session.hparams):
        if name.startswith(_ENVIRONMENT) == is_origin:
            del session.hparams[name]
    if isinstance(record, Origin):
        values: dict[str, Any] = {_ENVIRONMENT + name: text for name, text in record.environment.items()}
    else:
        values = record.parameters
    for name, value in values.items():
        if isinstance(value, bool):
            session.hparams[name].bool_value = value
        elif isinstance(value, int | float):
            session.hparams[name].number_value = value
        else:
            session.hparams[name].string_value = display.shortened(str(value), _LONGEST_HPARAM)
    if dict(session.hparams) == dict(before.session_start_info.hparams):
        return None
    session.start_time_secs = session.start_time_secs or record.time
    described = metadata.create_summary_metadata(data)
    return Value(tag=HPARAMS_SERIES[0], tensor=metadata.NULL_TENSOR, metadata=described)
