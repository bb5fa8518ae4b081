import pytest

import adaconv


@pytest.fixture(autouse=True)
def _reference():
    """Tests of a layer's wiring need not compile kernels. Those that do ask for a backend."""
    with adaconv.backend("reference"):
        yield
