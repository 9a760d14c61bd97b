from functools import partial

import pytest

import ax_rho


@pytest.fixture(params=["rho", "top_two", "real"])
def strategy(request):
    """Each strategy function in turn, with a horizon of five batches unless told otherwise."""
    return partial(getattr(ax_rho, f"{request.param}_strategy"), batches=5)
