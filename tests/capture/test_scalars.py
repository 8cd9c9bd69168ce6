import math

from detectron2.utils.events import EventStorage
from fvcore.common.history_buffer import HistoryBuffer
from hypothesis import given
from hypothesis import strategies as st

from d2_tracking.capture.scalars import ScalarReader, SeriesLimit

VALUES = st.floats(-1e6, 1e6) | st.sampled_from([math.nan, math.inf])
STEPS = st.lists(st.tuples(st.lists(VALUES, max_size=2), st.booleans()), min_size=5, max_size=70)


def reader(every_iteration=False, window=20):
    return ScalarReader(window, every_iteration)


@given(STEPS, st.booleans(), st.integers(1, 25))
def test_a_dense_series_has_the_stock_writers_value_and_a_sparse_one_is_exact(steps, smoothed, window):
    storage, ours, puts, sent = EventStorage(), reader(window=window), {}, set()
    for values, writes in steps:
        for value in values:
            storage.put_scalar("x", value, smoothing_hint=smoothed)
            puts[storage.iter] = value
        if writes:
            new = {at: {"x": value} for at, value in puts.items() if at not in sent}
            if new and any(at + 1 in puts for at in puts):
                value, at = storage.latest_with_smoothing_hint(window)["x"]
                new = {at: {"x": float(value)}}
            found = ours.read(storage, SeriesLimit(print))
            assert found.keys() == new.keys()
            assert all(
                found[at] == new[at]
                or math.isnan(found[at]["x"] + new[at]["x"])
                and str(found[at]) == str(new[at])
                for at in new
            )
            sent = set(puts)
        storage.step()


def test_a_history_that_has_begun_to_forget_is_still_read():
    storage, ours = EventStorage(), reader(every_iteration=True)
    storage.histories()["x"] = HistoryBuffer(max_length=5)
    found = {}
    for storage.iter in range(12):
        storage.put_scalar("x", storage.iter)
        if storage.iter % 3 == 2:
            found |= ours.read(storage, SeriesLimit(print))
    assert found == {at: {"x": at} for at in range(12)}
