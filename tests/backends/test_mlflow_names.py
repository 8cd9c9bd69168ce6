"""Name mapping, judged by MLflow's own validators."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

awkward = st.text("a./ @+%#~é猫\n\ud800:_-", max_size=8) | st.text(max_size=40) | st.text("é/.", min_size=240)


@pytest.fixture(scope="module")
def batches():
    from d2_tracking.backends.mlflow import batches

    return batches


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(name=awkward)
@example(name="x" * 250)
@example(name="..a")
def test_any_name_becomes_legal_and_a_legal_one_stays(batches, name):
    from mlflow.utils import validation
    from mlflow.utils.uri import validate_path_is_safe

    def is_legal(key):
        spelled = validation.validate_param_and_metric_name(key)
        return bool(spelled) and not validation.path_not_unique(key) and len(key) <= 250

    assert is_legal(batches.legal_key(name))
    assert (batches.legal_key(name) == name) == is_legal(name)
    assert batches.legal_key(name) != batches.legal_key(name + "!")
    path = batches.legal_path(name)
    assert validate_path_is_safe(path) == path and not validation.path_not_unique(path)
    assert len(path.encode()) <= 150 and not set(path) & set("+%~#?")


def test_rewritten_names_are_readable_and_the_same_in_every_release(batches):
    assert batches.legal_key("box_proposals/AR@100") == "box_proposals/AR_at_100-907d0e12"
    assert batches.legal_key("bbox/AP-bow_(weapon)") == "bbox/AP-bow__weapon-dea68f27"
