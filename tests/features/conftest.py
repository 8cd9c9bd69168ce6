import pytest

from tests.support import detector


@pytest.fixture(params=[detector.trainer, detector.plain], ids=["trainer", "plain"])
def train(request):
    return request.param
