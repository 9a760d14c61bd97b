"""Every verb that names an arm reads one decision."""

import html
import re

import numpy as np
import pandas as pd
import pytest

from ax_rho import (
    BatchClient,
    InputError,
    real_strategy,
    rho_strategy,
    top_two_strategy,
    uniform_strategy,
)
from ax_rho.analysis.cards import DecisionCard
from ax_rho.data.tables import memory
from integration_tests.helpers import by_arm, new_client, people, run

PRICES = pd.DataFrame({"arm": list("ABCD"), "cost": [0.0, 1.0, 1.0, 3.0]})
CLOSE = {"y": by_arm(B=0.3, C=0.32, D=0.34), "z": by_arm(A=10, B=10, C=10, D=5)}
CONSTRAINTS = {"none": [], "budget": ["cost <= 1"], "guardrail": ["z >= 0.95 * baseline"]}


def opening(client):
    (card,) = client.compute_analyses([DecisionCard()], display=False)
    return html.unescape(card.subtitle), dict(card.df.to_numpy())


def shares_in(headline):
    named = re.findall(r"“(\w+)”(?: to (\d+)%)?", headline)
    return {arm: int(share or 100) / 100 for arm, share in named}


def assert_one_story(client, allowed, one_for_all):
    best = client.get_best_arms(1).iloc[0]
    parameters, outcome, *_ = client.get_best_parameterization()
    predicted = client.predict([{"arm": arm} for arm in allowed])
    named = {
        parameters["arm"],
        client.estimate_winner()["arm"],
        client.get_stopping_summary().arms["arm"][0],
        allowed[np.argmax([each["y"][0] for each in predicted])],
    }
    assert named == {best["arm"]}
    for mean_and_error in (outcome["y"], predicted[allowed.index(best["arm"])]["y"]):
        assert mean_and_error == pytest.approx((best["mean"], best["sem"]))
    given = client.recommend(client.get_log())["arm"].value_counts(normalize=True)
    if one_for_all:
        assert given.to_dict() == {best["arm"]: 1}
    # The headline rounds to whole percents, and leaves out an arm with under one.
    apart = given.sub(pd.Series(shares_in(opening(client)[0])), fill_value=0)
    assert apart.abs().max() <= 0.02


@pytest.mark.parametrize(
    ("strategy", "goal", "features", "kind"),
    [
        (rho_strategy, "policy", [], "none"),
        (rho_strategy, "policy", ["age"], "budget"),
        (rho_strategy, "best_arm", ["age"], "guardrail"),
        (top_two_strategy, "policy", [], "budget"),
        (top_two_strategy, "policy", ["age"], "guardrail"),
        (top_two_strategy, "best_arm", ["age"], "none"),
        (top_two_strategy, "best_arm", [], "budget"),
        (real_strategy, "policy", [], "guardrail"),
        (real_strategy, "policy", ["age"], "none"),
        (real_strategy, "policy", ["age"], "budget"),
    ],
)
def test_all_readers_agree_in_a_close_run(strategy, goal, features, kind, tmp_path):
    options = {"goal": goal, "features": features, "arms": PRICES, "protect": False}
    client = new_client(
        strategy(batches=4, **options), "ABCD", constraints=CONSTRAINTS[kind], status_quo="A"
    )
    client.configure_tracking_metrics(["z"] * (kind != "guardrail"))
    run(client, 2, 800, **CLOSE)
    if strategy is top_two_strategy:
        client.save_to_json_file(path := str(tmp_path / "client.json"))
        before, client = client.recommend(people(9)), BatchClient.load_from_json_file(path)
        pd.testing.assert_frame_equal(before, client.recommend(people(9)))
    one_for_all = goal == "best_arm" or (kind == "none" and not features)
    allowed = sorted(client.get_best_arms(4)["arm"])
    assert ("D" in allowed) == (kind == "none")
    assert_one_story(client, allowed, one_for_all)


def test_without_features_the_effects_are_differences_of_the_arms_means():
    doses = pd.DataFrame({"arm": list("ABC"), "dose": [0.0, 1.0, 2.0]})
    client = new_client(uniform_strategy(arms=doses, formula="dose"))
    run(client, 1, 1500, y=by_arm(B=1.0, C=0.3))
    means = client.get_best_arms(3).set_index("arm")["mean"]
    effects = client.predict_effects(people(9, 1)).set_index("arm")["effect"]
    np.testing.assert_allclose(effects, means[["B", "C"]] - means["A"])
    assert set(client.recommend(people(9))["arm"]) == {"B"}


def test_a_wrong_model_under_targeting_still_gives_the_arms_means():
    # The arms went to opposite ends of x, where a straight line misses B's curve.
    rng, size = np.random.default_rng(0), 20_000
    x = rng.uniform(-2, 2, size)
    chance = np.where(abs(x) < 1, 0.9, 0.1)
    is_b = rng.random(size) < chance
    log = pd.DataFrame({"x": x, "arm": np.where(is_b, "B", "A")})
    log["propensity"] = np.where(is_b, chance, 1 - chance)
    log["y"] = rng.normal(is_b * (x**2 - 1))
    client = new_client(uniform_strategy(features=["x"], model="linear"), "AB")
    client.attach_log(log)
    best = client.get_best_arms(2)
    assert best["arm"].tolist() == ["B", "A"]
    # Weighted means of 3,600 effective units an arm, of sd 1 and 1.8, have a gap of error 0.04.
    assert best["mean"][0] - best["mean"][1] == pytest.approx(1 / 3, abs=0.12)


def test_a_bound_that_the_status_quo_breaks_is_kept_by_the_arm_that_can():
    strategy = uniform_strategy(features=["x"], protect=False)
    client = new_client(strategy, constraints=["z >= 1.03 * baseline"], status_quo="A")
    kept = {"A": 10, "B": 10.2, "C": 11}
    run(client, 2, 1500, y=by_arm(A=1, B=0.5), z=by_arm(**kept))
    assert client.recommend(people(9, 2000))["arm"].map(kept).mean() >= 10.3
    assert client.get_best_parameterization()[0] == {"arm": "C"}
    assert opening(client)[1]["Bounds"] == "It is shown to keep “z ≥ 1.03 * baseline”."


@pytest.mark.parametrize("goal", ["policy", "best_arm"])
def test_every_verb_says_when_nothing_keeps_a_bound(goal):
    dd = pytest.importorskip("dask.dataframe")
    strategy = uniform_strategy(goal=goal, protect=False)
    client = new_client(strategy, constraints=["z >= 20"], status_quo="A")
    run(client, 1, 600, y=by_arm(B=1), z=by_arm(A=10, B=10, C=10))
    verbs = [
        lambda: client.recommend(people(9)),
        lambda: client.recommend(dd.from_pandas(people(9), 2)).compute(),
        client.get_best_arms,
    ]
    for verb in verbs:
        with pytest.warns(UserWarning, match="Nothing is shown to keep z >= 20"):
            assert set(verb()["arm"]) == {"A"}
    headline, lines = opening(client)
    assert headline.startswith("Nothing is shown to keep the limits, not even “A”")
    assert lines["Bounds"] == "It breaks “z ≥ 20”."
    assert client.estimate_winner()["verdict"].startswith("No arm is shown to keep")


def test_a_bound_that_nothing_keeps_for_these_people_is_not_passed_over():
    strategy = uniform_strategy(features=["x"], protect=False)
    client = new_client(strategy, constraints=["z >= 9"], status_quo="A")
    run(client, 1, 3000, y=by_arm(B=1), z=lambda rows, rng: rng.normal(8 + 4 * rows["x"]))
    assert set(client.recommend(people(9))["arm"]) == {"B"}
    with pytest.warns(UserWarning, match="Nothing is shown to keep z >= 9"):
        assert set(client.recommend(people(9).assign(x=0))["arm"]) == {"A"}


def test_the_opening_gives_a_mixs_effect_on_every_metric():
    strategy = uniform_strategy(arms=PRICES)
    client = new_client(strategy, "ABCD", constraints=["cost <= 0.25"], status_quo="A")
    client.configure_tracking_metrics(["z"])
    log = pd.DataFrame({"arm": np.resize(list("ABCD"), 4000), "propensity": 0.25})
    rng = np.random.default_rng(0)
    client.attach_log(log := log.assign(y=by_arm(B=2)(log, rng), z=by_arm(B=-4)(log, rng)))
    headline, lines = opening(client)
    assert headline == "Roll out a mix: “A” to 75% and “B” to 25%."
    means = log.groupby("arm")[["y", "z"]].mean()
    share = (client.recommend(log)["arm"] == "B").mean()
    gain, loss = share * (means.loc["B"] - means.loc["A"])
    stated = re.findall(r"(\w+ \w+) by \+?([\d.]+)", lines["Effect"] + lines["Other metrics"])
    assert {words: float(size) for words, size in stated} == pytest.approx(
        {"raises y": gain, "lowers z": -loss, "changes cost": share}, rel=0.01
    )


def test_effects_that_cannot_fit_in_memory_are_refused_at_once(monkeypatch):
    client = new_client(uniform_strategy(), [f"a{i}" for i in range(200)])
    run(client, 1, 1000, y=by_arm())
    monkeypatch.setattr(memory, "_memory_limit", lambda: 1e8)
    with pytest.raises(InputError, match=r"1,990,000 rows .* Pass fewer people"):
        client.predict_effects(people(9, 10_000))
