"""Converts records to W&B's own data types: tables, charts, images, HTML panels and artifacts."""

import html
import math
from pathlib import Path
from typing import Any

import PIL.Image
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
    """Return what a record adds to the history, by key."""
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


def image(
    record: records.Image, file: Path, folder: Path, labels: dict[int, str], as_png: bool
) -> dict[str, Any]:
    """Return what an image adds to the history: the picture, and any overlay with its layers of boxes.

    `folder` is the run's. `labels` is updated with the boxes' class names, and must be passed again with the
    next image of this name, since W&B keeps only the last names that it was given for a key.
    """
    source = PIL.Image.open if as_png else str  # The SDK copies a file as it is, and saves a picture as PNG.
    key = names.media(record.name)
    images = {key: wandb.Image(source(file))}
    if not record.overlay:
        return images
    plain_picture = folder / record.overlay["path"]
    if plain_picture.is_file():
        for boxes in record.overlay["layers"].values():
            labels.update({box["class_id"]: box["label"] for box in boxes})
        layers = {
            layer: {"box_data": [_box(box) for box in boxes], "class_labels": labels.copy()}
            for layer, boxes in record.overlay["layers"].items()
        }
        images[f"{key} (boxes)"] = wandb.Image(source(plain_picture), boxes=layers)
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
        name = names.artifact(target.id, f"file-{record.name}")  # W&B allows a name only one type.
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
    """Return a config's dotted keys as nested dicts. W&B cannot filter by a key that holds a dot."""
    tree: dict[str, Any] = {}
    for key, value in parameters.items():
        *parents, leaf = key.split(".")
        prefixes = (".".join(parents[: depth + 1]) for depth in range(len(parents)))
        if any(prefix in parameters for prefix in prefixes):  # `a.b` cannot go under `a` if that has a value.
            tree[key] = value
            continue
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return tree


def _box(box: records.Box) -> dict[str, Any]:
    data: dict[str, Any] = {
        "position": dict(zip(("minX", "minY", "maxX", "maxY"), box["xyxy"], strict=True)),
        "domain": "pixel",
        "class_id": box["class_id"],
        "box_caption": box["label"],
    }
    score = box["score"]
    if score is not None:
        data["box_caption"] = f"{box['label']} {score:.2f}"
        data["scores"] = {"score": score}
    return data


def _histogram(record: records.Histogram) -> Any:
    """Return a histogram, with neighbouring buckets merged if there are more than W&B takes."""
    group = math.ceil(len(record.counts) / _MOST_BUCKETS) or 1
    starts = range(0, len(record.counts), group)
    counts = [sum(record.counts[start : start + group]) for start in starts]
    right_edges = [record.edges[start : start + group][-1] for start in starts]
    left_edge = min([record.minimum, *right_edges[:1]])
    return wandb.Histogram(np_histogram=(counts, [left_edge, *right_edges]))


def _precision_recall(record: records.PrecisionRecall) -> Any:
    """Return W&B's own chart of the curves. Each is thinned evenly to its share of the chart's rows."""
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
    """Return W&B's own chart of a confusion matrix. A large one has only its largest counts."""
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
    """Return a confusion matrix as an HTML table, with each cell coloured by its share of its row."""
    labels = [html.escape(label) for label in record.labels]
    headings = "".join(f'<th scope="col"><span>{label}</span>' for label in labels)
    rows = [f"<tr><td>true ↓ predicted →{headings}"]
    for label, counts, shares in zip(labels, record.counts, display.row_shares(record), strict=True):
        cells = "".join(map(_shaded_cell, counts, shares))
        rows.append(f'<tr><th scope="row">{label}{cells}')
    caption = f"{html.escape(display.confusion_title(record))}. Colour: share of the row."
    return f"<style>{_MATRIX_STYLE}</style><p>{caption}</p><table>{''.join(rows)}</table>"


def _shaded_cell(count: int, share: float) -> str:
    if not count:
        return "<td>"
    colour = "#fff" if share > 0.55 else "#000"
    return f'<td title="{share:.1%}" style="background:rgba(8,81,156,{share});color:{colour}">{count}'
