"""Records as W&B's own data types."""

import html
import math
from pathlib import Path
from typing import Any

import wandb

from ...journal import records
from ...journal.redaction import without_credentials
from .. import display
from ..base import Target
from . import names
from .settings import lasting_path

_MOST_BUCKETS = 512
_MOST_CHART_ROWS = 10_000  # The SDK cuts a chart's table off there, silently.
_MATRIX_STYLE = (
    "body{font:13px sans-serif;background:#fff;color:#000}table{border-collapse:collapse}"
    "td,th{border:1px solid #ddd;padding:4px 8px;text-align:right;white-space:nowrap}"
    "th[scope=col]{vertical-align:bottom;text-align:center}th span{writing-mode:vertical-rl;rotate:180deg}"
)


def values(record: records.Record) -> dict[str, Any]:
    """What the record adds to the history."""
    match record:
        case records.Scalars():
            return {names.series(name): value for name, value in record.values.items()}
        case records.Histogram():
            return {names.series(record.name): _histogram(record)}
        case records.Table():
            shown = display.table(record)
            table = wandb.Table(columns=shown.columns, data=shown.rows, allow_mixed_types=True)
            return {names.media(record.name): table}
        case records.PrecisionRecall():
            return {names.media(record.name): _precision_recall(record)}
        case records.Confusion():
            shaded = _page(_shaded_matrix(record))  # W&B's own chart draws bars, and has no colours.
            return {
                names.media(record.name): _confusion(record),
                names.media(f"{record.name} (shares)"): shaded,
            }
        case records.Text():
            return {names.media(record.name): _page(f"<pre>{html.escape(record.text)}</pre>")}
    return {}


def image(record: records.Image, file: Path, folder: Path, labels: dict[int, str]) -> dict[str, Any]:
    """`labels` collects class names: W&B keeps only the last ones given for a key."""
    key = names.media(record.name)
    images = {key: wandb.Image(str(file))}
    if record.overlay and (plain := folder / record.overlay["path"]).is_file():
        layers = record.overlay["layers"]
        labels |= {box["class_id"]: box["label"] for boxes in layers.values() for box in boxes}
        images[f"{key} (boxes)"] = wandb.Image(
            str(plain),
            boxes={
                layer: {"box_data": [_box(box) for box in boxes], "class_labels": labels.copy()}
                for layer, boxes in layers.items()
            },
        )
    return images


def bind(run: Any, key: str, value: Any, iteration: int) -> str:
    """Start the upload of a value's file, if it has one, and return the value's key in the history.

    `run.log` would do that too, but perhaps on the script's thread, and under a name that holds W&B's step,
    which differs when an entry is sent again.
    """
    if hasattr(value, "table"):  # A chart.
        key += "_table"
        value = value.table
    if isinstance(value, wandb.Table):  # W&B's interface reads a table from an artifact.
        stored = wandb.Artifact(names.artifact(f"table-{run.id}", key), "run_table")
        stored.add(value, "table")
        run.log_artifact(stored)
    if isinstance(value, wandb.Table | wandb.Image | wandb.Html):
        value.bind_to_run(run, key, iteration)
    return key


def artifact(record: records.Checkpoint | records.Artifact, file: Path, target: Target) -> Any:
    """Return a checkpoint or a user's file as an artifact, of which each iteration is a version."""
    about: dict[str, Any] = {"iteration": record.iteration}
    if isinstance(record, records.Artifact):
        name = names.artifact(target.id, f"file-{record.name}")  # A name has only one type.
        result = wandb.Artifact(name, "file", record.name, about | {"name": record.name})
    else:
        about["classes"] = record.classes
        about["metrics"] = {
            key: value for key, value in record.metrics.items() if math.isfinite(float(value))
        }
        description = display.model_name(target.name, record.name)
        result = wandb.Artifact(names.artifact(target.id, record.name), "model", description, about)
        if record.config:
            with result.new_file("config.yaml", encoding="utf-8") as config:
                config.write(record.config)
        if target.offline:
            file = lasting_path(file, record.fingerprint, target.directory / "wandb/checkpoints")
    # By default the SDK would make two copies: one to upload from, and one for its cache.
    result.add_file(str(file), name=Path(record.path).name, skip_cache=True, policy="immutable")
    return result


def metadata(origin: records.Origin, settings: Any) -> dict[str, Any]:
    """Return the content of `wandb-metadata.json`. The SDK's own would describe the uploader."""
    program, *arguments = origin.command or [""]
    remote = without_credentials(settings.git_remote_url or origin.repository)
    return {
        "program": origin.script or program,
        "args": arguments,
        "executable": origin.python,
        "root": origin.root or origin.cwd,
        "git": {"remote": remote, "commit": settings.git_commit or origin.commit},
    }


def nested(parameters: dict[str, Any]) -> dict[str, Any]:
    """W&B reads a dot in a config key as a path, and cannot filter by a key that holds one."""
    tree: dict[str, Any] = {}
    for key, value in parameters.items():
        *parents, leaf = key.split(".")
        if any(".".join(parents[: depth + 1]) in parameters for depth in range(len(parents))):
            parents, leaf = [], key
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return tree


def _box(box: records.Box) -> dict[str, Any]:
    score = box["score"]
    return {
        "position": dict(zip(("minX", "minY", "maxX", "maxY"), box["xyxy"], strict=True)),
        "domain": "pixel",
        "class_id": box["class_id"],
        "box_caption": box["label"] if score is None else f"{box['label']} {score:.2f}",
    } | ({} if score is None else {"scores": {"score": score}})


def _histogram(record: records.Histogram) -> Any:
    group = math.ceil(len(record.counts) / _MOST_BUCKETS) or 1
    starts = range(0, len(record.counts), group)
    counts = [sum(record.counts[start : start + group]) for start in starts]
    edges = [record.edges[start : start + group][-1] for start in starts]
    return wandb.Histogram(np_histogram=(counts, [min([record.minimum, *edges[:1]]), *edges]))


def _precision_recall(record: records.PrecisionRecall) -> Any:
    most = max(2, _MOST_CHART_ROWS // max(1, len(record.curves)))
    rows = []
    for curve in record.curves:
        points = [[curve["label"], *map(display.rounded, point)] for point in display.curve_points(curve)]
        if len(points) > most:
            points = [points[n * (len(points) - 1) // (most - 1)] for n in range(most)]
        rows += points
    return wandb.plot_table(
        "wandb/area-under-curve/v0",
        wandb.Table(columns=["class", "precision", "recall", "threshold"], data=rows),
        {"x": "recall", "y": "precision", "class": "class"},
        {"title": record.name, "x-axis-title": "Recall", "y-axis-title": "Precision"},
    )


def _confusion(record: records.Confusion) -> Any:
    if len(record.labels) ** 2 > _MOST_CHART_ROWS:
        cells = display.confusions(record)[:_MOST_CHART_ROWS]
    else:
        cells = list(display.confusion_cells(record))
    columns = ["Actual", "Predicted", "nPredictions"]
    return wandb.plot_table(
        "wandb/confusion_matrix/v1",
        wandb.Table(columns=columns, data=[list(cell) for cell in cells]),
        {column: column for column in columns},
        {"title": display.confusion_title(record)},
    )


def _page(body: str) -> Any:
    return wandb.Html(f'<meta charset="utf-8">{body}', inject=False, data_is_not_path=True)


def _shaded_matrix(record: records.Confusion) -> str:
    labels = [html.escape(label) for label in record.labels]
    rows = [
        "<tr><td>true ↓ predicted →" + "".join(f'<th scope="col"><span>{label}</span>' for label in labels)
    ]
    for label, counts, shares in zip(labels, record.counts, display.row_shares(record), strict=True):
        rows.append(f'<tr><th scope="row">{label}' + "".join(map(_shaded_cell, counts, shares)))
    caption = f"{html.escape(display.confusion_title(record))}. Colour: share of the row."
    return f"<style>{_MATRIX_STYLE}</style><p>{caption}</p><table>{''.join(rows)}</table>"


def _shaded_cell(count: int, share: float) -> str:
    style = f"background:rgba(8,81,156,{share});color:{'#fff' if share > 0.55 else '#000'}"
    return f'<td title="{share:.1%}" style="{style}">{count}' if count else "<td>"
