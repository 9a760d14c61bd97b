import pytest

from integration_tests.stateful.machine import run_sequences


@pytest.mark.parametrize("seed", range(2))
def test_random_sequences_of_calls_keep_every_promise(seed):
    failures = run_sequences(60, seed)
    assert not failures, str(min(failures, key=lambda failure: len(failure.lines)))
