from functools import partial

import pytest

import ax_rho
from examples.gaussian_process import GaussianProcess
from examples.new_allocator import Optimistic

BUILT_IN = {
    "rho": ax_rho.rho_strategy,
    "top_two": ax_rho.top_two_strategy,
    "real": ax_rho.real_strategy,
}
EXAMPLES = {
    "own_model": partial(ax_rho.top_two_strategy, model=GaussianProcess()),
    "own_allocator": partial(ax_rho.make_strategy, Optimistic()),
}


def pytest_generate_tests(metafunc):
    """Every test with a `strategy` runs for ours; the contract also for the two examples."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "strategy" in metafunc.fixturenames and not any("strategy" in m.args[0] for m in marks):
        is_contract = metafunc.module.__name__.endswith("test_contract")
        names = [*BUILT_IN, *(EXAMPLES if is_contract else ())]
        metafunc.parametrize("strategy", names, indirect=True)


@pytest.fixture
def strategy(request):
    """A strategy function, with a horizon of five batches unless told otherwise."""
    return partial((BUILT_IN | EXAMPLES)[request.param], batches=5)


@pytest.fixture
def earning(strategy):
    """The same, set to earn: it then follows a certain winner, and does not split evenly."""
    options = {ax_rho.rho_strategy: {"earn": 1}, ax_rho.top_two_strategy: {"coin": 1}}
    return partial(strategy, **options.get(strategy.func, {}))
