"""The name of an evaluation, and finding the one under which a script has put its results in a storage."""

from dataclasses import dataclass, replace

from ..journal.rules import Values, contradicts, headline_in, is_same_result


@dataclass(frozen=True)
class Name:
    """The name of an evaluation, as text that goes around the task in each of its results.

    `Name("test/", "_2").series("bbox/AP")` is "test/bbox_2/AP". `Name()` changes nothing.
    """

    before: str = ""
    after: str = ""
    omitted: str | None = None  # A task that the script has left out of its series, as in "student/AP".

    def series(self, result: str) -> str:
        """Return the series for one of an evaluator's results, such as "bbox/AP", or for a task alone."""
        task, slash, rest = result.partition("/")
        stem = self.before + task
        if task == self.omitted:
            stem = self.before.rstrip("/")
        return f"{stem}{self.after}{slash}{rest}"

    def numbered(self, number: str) -> "Name":
        """Return this name with a number such as "_2" at its end."""
        return replace(self, after=self.after + number)

    def without(self, dataset: str | None) -> "Name":
        """Return this name without the data set. What is left is a label that tells models apart."""
        folders = self.before.split("/")
        after = self.after
        for folder, suffix in ((dataset, ""), (f"{dataset}_TTA", "_TTA")):
            if folder in folders[:-1]:
                folders.remove(str(folder))
                after = suffix + after
        return Name("/".join(folders), after)

    @property
    def suffix(self) -> str:
        """The name as an ending, for things that belong to no task, such as pictures."""
        if not self.before:
            return self.after
        return f"_{self.before.strip('/_')}{self.after}"


def validation_series(losses: Values, *folders: str | None) -> Values:
    """Return a model's losses as series, such as "validation/DATASET/LABEL/total_loss".

    `folders` are the parts in the middle. Those that are None or empty are left out.
    """
    prefix = ["validation", *folders]
    return {"/".join(filter(None, [*prefix, name])): value for name, value in losses.items()}


def names_in(stored: Values, results: Values) -> list[Name]:
    """Return each name under which a script may have put an evaluator's results into its storage.

    `stored` holds the storage's values. A series is a candidate if it has the value of the headline result,
    and ends as that does. The names come in the order of their series.
    """
    if not results:
        return []
    headline = headline_in(results) or next(iter(results))
    task, slash, rest = headline.partition("/")
    ending = slash + rest
    found = []
    for series, value in stored.items():
        if not (series.endswith(ending) and is_same_result(value, results[headline])):
            continue
        stem = series.removesuffix(ending)
        before, has_task, after = stem.rpartition(task)
        name = Name(before, after)
        if not has_task:
            name = Name(f"{stem}/", omitted=task)
        values = {name.series(result): value for result, value in results.items()}
        # Where the task does not show, one equal number would be too little evidence.
        is_complete = slash and all(each in stored for each in values if each.startswith(f"{stem}/"))
        if (has_task or is_complete) and not contradicts(values, stored):
            found.append(name)
    return found
