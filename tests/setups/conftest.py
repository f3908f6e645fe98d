import pytest


@pytest.fixture(params=["ours first", "ours last"])
def order(request):
    """Runs the test twice, with ``ThreadsPlugin`` before and after the others."""
    return request.param
