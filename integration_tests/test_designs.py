"""Decisions stay right when a column that is no feature drives both the draw and the outcome."""

import numpy as np
import pandas as pd
import pytest
from ax.api.configs import ChoiceParameterConfig
from scipy import stats

import ax_rho
from benchmarks.intervals.designs import study

CHANCE = 1e-3  # that a bound below is passed by luck


def test_random_designs():
    """The short form of `benchmarks intervals.designs`."""
    runs = study(range(1000, 1096))
    standing_out, intervals = runs["stands out"].sum(), runs["intervals"].sum()
    assert standing_out > 10
    assert runs["wrongly"].sum() <= stats.binom.isf(CHANCE, standing_out, 0.05)
    assert runs["covering"].sum() >= stats.binom.ppf(CHANCE, intervals, 0.95)
    excess = runs["regret"] - runs["weighted regret"]
    assert excess.mean() <= stats.norm.isf(CHANCE) * excess.sem()


def client_with(strategy, arms):
    client = ax_rho.BatchClient(random_seed=0)
    client.configure_experiment([ChoiceParameterConfig("t", arms, "str", is_ordered=False)])
    client.set_status_quo({"t": arms[0]})
    client.configure_optimization("y")
    client.set_generation_strategy(strategy)
    return client


def visit(client, people, rng, level):
    """One batch in which B adds 0.3 and every later arm takes 0.3 off."""
    batch = client.get_next_batch(people)
    effect = batch["t"].map({"A": 0, "B": 0.3}).fillna(-0.3)
    client.attach_outcomes(batch.assign(y=level + effect + rng.normal(size=len(batch))))


@pytest.mark.parametrize(
    "make",
    [
        ax_rho.rho_strategy,
        ax_rho.top_two_strategy,
        ax_rho.real_strategy,
        lambda **options: ax_rho.real_strategy(rank=1, noise_variance=1.0, **options),
        lambda **options: ax_rho.uniform_strategy(model="linear", **options),
    ],
    ids=["rho", "top_two", "real", "low_rank", "linear"],
)
def test_members_are_not_given_the_arm_that_only_they_could_get(make, tmp_path):
    client = client_with(make(batches=3, features=["x"], eligible={"C": "member"}), list("ABC"))
    rng = np.random.default_rng(0)
    for number in range(2):
        people = pd.DataFrame({"unit_id": 4000 * number + np.arange(4000)})
        people = people.assign(x=rng.normal(size=4000), member=rng.random(4000) < 0.3)
        visit(client, people, rng, 3 * people["member"])
    # The rule is then dropped, and the earlier batches were steered by it all the same.
    client.set_generation_strategy(make(batches=3, features=["x"]))
    client.save_to_json_file(tmp_path / "run.json")
    for each in (client, ax_rho.BatchClient.load_from_json_file(tmp_path / "run.json")):
        assert (each.recommend(people)["t"] == "B").mean() > 0.95
        effects = each.predict_effects(people).query("t == 'C'")
        assert abs(effects["effect"].mean() + 0.3) < stats.norm.isf(CHANCE) * effects["sem"].mean()


def test_a_guardrail_is_not_confounded_by_who_could_get_an_arm():
    strategy = ax_rho.rho_strategy(
        batches=3, eligible={"B": "member"}, constraints=["spend >= 0.98 * baseline"], protect=False
    )
    client, rng = client_with(strategy, list("AB")), np.random.default_rng(0)
    for number in range(2):
        people = pd.DataFrame({"unit_id": 4000 * number + np.arange(4000)})
        batch = client.get_next_batch(people := people.assign(member=rng.random(4000) < 0.3))
        treated, noise = batch["t"] == "B", rng.normal(size=(2, 4000))
        spend = 10 + 5 * people["member"] - 2 * treated + noise[1]
        client.attach_outcomes(batch.assign(y=treated + noise[0], spend=spend))
    chosen = client.recommend(people)["t"]
    assert 0 < 2 * (chosen == "B").mean() <= 0.02 * 11.5
