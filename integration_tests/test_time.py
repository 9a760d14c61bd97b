"""Effects that change, or seem to, through real experiments."""

import numpy as np
import pytest

from ax_rho import real_strategy, rho_strategy, uniform_strategy
from ax_rho.allocators.interface import default_floor
from ax_rho.models.low_rank import model as low_rank
from ax_rho.models.tests.test_default import belief_of
from integration_tests.helpers import new_client, people, run
from integration_tests.test_real import client_with, earned, units


@pytest.mark.parametrize("strategy", [real_strategy, lambda **given: rho_strategy(earn=1, **given)])
def test_a_leader_that_was_overtaken_unseen_does_not_stand_out(strategy):
    def overtaken(rows, rng):
        late = (rows["arm"] == "D") * (rows["trial_index"] >= 5)
        return rng.normal(0.6 * (rows["arm"] == "B") + 1.2 * late)

    tried = 0
    for seed in range(3):
        client = new_client(strategy(batches=16), "ABCD", seed=seed)
        rows = run(client, 16, 600, seed, y=overtaken)
        winner = client.estimate_winner()
        assert winner["arm"] == "D" or not winner["stands_out"]
        tried += (rows.query("trial_index >= 6")["arm"] != "B").sum()
    from_floor = 3 * sum(600 * default_floor(number, earn=1) * 3 / 4 for number in range(7, 17))
    assert tried > from_floor + 4 * from_floor**0.5


def test_a_new_mix_of_people_is_no_change_of_effects():
    def changed(feature, seed):
        client = new_client(uniform_strategy(features=[feature]), "AB", seed=seed)
        for number, share in enumerate([0.1, 0.1, 0.9]):
            rng, table = np.random.default_rng([seed, number]), people(number, 1000)
            batch = client.get_next_batch(table := table.assign(x=rng.random(1000) < share))
            effect = (batch["arm"] == "B") * np.where(table["x"], -0.6, 0.4)
            client.attach_outcomes(batch.assign(y=rng.normal(effect)))
        return belief_of(client).has_changed

    assert not any(changed("x", seed) for seed in range(5))
    assert all(changed("age", seed) for seed in range(2))  # The model cannot see the mix.


def test_real_and_its_results_share_one_run_of_the_sampler(monkeypatch):
    runs, fit = [], low_rank.fit_low_rank

    def counted(rows, *arguments, **options):
        runs.append(len(rows))
        return fit(rows, *arguments, **options)

    monkeypatch.setattr(low_rank, "fit_low_rank", counted)
    client = client_with()
    for number in range(4):
        batch = client.get_next_batch(table := units(number, 300))
        if number:
            client.recommend(units(9))
        client.attach_outcomes(batch[["unit_id"]].assign(y=earned(table, batch)))
        client.recommend(units(9))
    assert runs == [300, 600, 900, 1200]
