import math
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from d2_tracking.backends import display
from d2_tracking.journal import records as r


def reason_of(call, rank=""):
    """In the form that a journal holds."""
    try:
        call()
    except Exception as error:  # noqa: BLE001
        first = f"{type(error).__name__}: {error}".splitlines()[0]
        return f"{rank}{first}\n\n{''.join(traceback.format_exception(error))}"


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (41.23456789, 41.23),
        (0.000123456, 0.0001235),
        (-99.996, -100),
        (41_699_936.0, 41_699_936),
        (89_999, 89_999),
        (12345.678, 12346),
        (math.inf, math.inf),
    ],
)
def test_numbers_are_rounded_and_counts_stay_whole(value, shown):
    assert display.summary(r.Summary(values={"x": value})) == {"x": shown}


def test_the_per_class_table_gets_units_and_other_tables_keep_their_headings():
    columns, rows = ["class", "instances", "AP", "best_f1"], [["0.123456", 123456, 100 / 3, None]]
    record = r.Table(iteration=3, name=r.per_class_table("val", "segm"), columns=columns, rows=rows)
    shown = display.table(record)
    assert shown.columns == ["class", "instances", "AP (%)", "best F1 (0-1)"]
    assert shown.rows == [["0.123456", 123456, 33.33, None]]
    assert record.rows[0][2] == 100 / 3
    assert display.table(r.Table(iteration=3, name="mine", columns=columns, rows=rows)).columns == columns


def test_a_rare_class_weighs_as_much_in_a_confusion_matrix_as_a_common_one():
    counts = [[900, 0, 100], [1, 3, 0], [0, 0, 0]]
    matrix = r.Confusion(iteration=1, name="mix", labels=["a", "b", "none"], counts=counts, threshold=0.31234)
    assert display.row_shares(matrix) == [[0.9, 0, 0.1], [0.25, 0.75, 0], [0, 0, 0]]
    assert display.confusion_title(matrix) == "mix (score > 0.31234)"
    assert display.confusion_title(r.Confusion(iteration=1, name="mix", labels=[], counts=[])) == "mix"


def test_a_failure_is_one_line_and_its_traceback_follows_in_the_console():
    reason = reason_of(lambda: fail(OSError("no space\nleft")), "rank 3: ")
    assert display.reason_line(reason) == "rank 3: OSError: no space"
    assert display.reason_details(reason).startswith("Traceback")
    assert display.ending("failed", reason).startswith("Run failed: rank 3: OSError: no space\nTraceback")
    assert display.ending("stopped", "SIGTERM") == "Run stopped: SIGTERM"
    assert display.reason_line("") == ""


def test_the_line_names_the_error_that_a_loader_worker_relayed():
    from torch._utils import ExceptionWrapper

    try:
        fail(FileNotFoundError("cells/7.png"))
    except OSError:
        wrapper = ExceptionWrapper(where="in DataLoader worker process 2")
    line = display.reason_line(reason_of(wrapper.reraise, "rank 1: "))
    assert line == "rank 1: FileNotFoundError: cells/7.png (in DataLoader worker process 2)"


def test_the_line_names_the_error_of_a_spawned_process():
    from torch.multiprocessing import ProcessRaisedException

    inner = display.reason_details(reason_of(lambda: fail(KeyError("boxes"))))
    error = ProcessRaisedException(f"\n\n-- Process 1 terminated with the following error:\n{inner}", 1, 9)
    assert display.reason_line(reason_of(lambda: fail(error))) == "KeyError: 'boxes'"


def test_an_error_without_a_first_line_is_explained():
    assert display.reason_line(reason_of(lambda: fail(ValueError("\n  bad size")))) == "ValueError: bad size"
    line = display.reason_line(reason_of(lambda: fail(AssertionError())))
    assert line == f"AssertionError at test_display.py:{fail.__code__.co_firstlineno + 1}: raise error"


@given(st.text(max_size=60), st.integers(1, 50))
def test_a_shortened_text_fits_and_keeps_its_end(text, longest):
    short = display.shortened(text, longest)
    assert len(short) == min(len(text), longest)
    assert short.endswith(text[-max(1, (longest - 5) // 2) :])
