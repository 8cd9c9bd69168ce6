"""`d2-tracking sync` of a run that MLflow has never seen, beside a bare `log_batch` loop."""

from pathlib import Path
from statistics import mean

from . import commands, journals, report
from .lab import Lab


def measure(lab: Lab) -> list[str]:
    writes = lab.size(4500)
    points = writes * len(journals.SERIES)
    ours, bare, loop = [], [], []
    for is_ours in (True, False, False, True):  # The database grows, which this order evens out.
        site = lab.site("mlflow")
        if is_ours:
            job = lab.job(journals.record, 0, at=[site])
            job.hear()
            job.ask(writes)
            job.tell(None)
            job.wait()
            ours.append(points / commands.sync(job.directory / "out", "mlflow", site.env).seconds)
        else:
            script = Path(__file__).with_name("bare_batches.py")
            finished = commands.python(script, writes, *journals.SERIES, env=site.env)
            bare.append(points / finished.seconds)
            loop.append(points / float(finished.stdout.split()[0]))
        if len(site.iterations(journals.SERIES[-1])) != writes:
            raise RuntimeError("MLflow did not get every point.")

    def row(peer: str, rates: list[float]) -> report.Row:
        return report.compared(f"`sync` of {points:,} points", mean(ours), peer, mean(rates), "/s", 0.8, True)

    return [report.targets(row("`log_batch` script, start to exit", bare), row("its loop alone", loop))]
