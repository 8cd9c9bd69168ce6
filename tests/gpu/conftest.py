import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """`make test-gpu` selects "cuda", and the other targets "cpu"."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.fail("torch finds no GPU.", pytrace=False)
    return request.param
