"""A run as HTML, for notebooks."""

from html import escape

from .chart import chart
from .finding import name_of
from .overview import Overview
from .progress import urls_of
from .records import is_headline
from .rules import is_training_loss


def to_html(run: Overview) -> str:
    folder, standing = run.folder, run.folder.standing()
    parts = [f"<p>Run <b>{escape(name_of(folder))}</b> ({folder.id}): {escape(standing.status)}</p>"]
    if standing.reason:
        parts.append(f"<pre>{escape(standing.reason)}</pre>")
    for tracker, url in urls_of(folder).items():
        text = escape(url)
        link = (
            f'<a href="{text}">{text}</a>'
            if url.startswith(("http://", "https://"))
            else f"<code>{text}</code>"
        )
        parts.append(f"<div>{escape(tracker)}: {link}</div>")
    # The totals come first, since a chart has room for only so many.
    terms = filter(is_training_loss, run.series)
    losses = {name: run.series[name] for name in [run.loss, *run.validation_losses, *terms] if name}
    scores = {name: points for name, points in run.series.items() if is_headline(name.removesuffix("50"))}
    return f"<div>{''.join(parts)}{chart('Loss', losses)}{chart('Evaluation', scores)}</div>"
