import pytest

from concap_scale import spectrum as sp


@pytest.fixture(autouse=True)
def serial_blas():
    with sp.threads(1):  # as in a run
        yield
