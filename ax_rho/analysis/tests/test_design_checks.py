"""Designs that an interval must see through, or own up to."""

import numpy as np
import pandas as pd
import pytest
import torch
from ax.analysis.healthcheck.healthcheck_analysis import HealthcheckStatus

from ax_rho import top_two_strategy, uniform_strategy
from ax_rho.analysis.health import arms_alike, changing_effects
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.inference.intervals import interval
from ax_rho.inference.tests.logs import coverage, drawn_batch, estimate_arms, normal
from benchmarks.intervals.widths import one_run
from integration_tests.helpers import by_arm, new_client, people, run

RUNS = 200
# Three standard errors below 95%, even if all of a run's intervals miss together.
LEAST_COVERAGE = 0.95 - 3 * (0.95 * 0.05 / RUNS) ** 0.5


def logged(chance_of_b, claimed, **options):
    """A log whose members did better. Each chance is a pair: for others, and for members."""
    rng = np.random.default_rng(0)
    member = rng.integers(2, size=6000)
    is_b, said = rng.random(6000) < np.take(chance_of_b, member), np.take(claimed, member)
    log = pd.DataFrame({"arm": np.where(is_b, "B", "A"), "member": member, "y": rng.normal(member)})
    client = new_client(uniform_strategy(features=options.pop("features", [])), "AB")
    client.attach_log(log.assign(propensity=np.where(is_b, said, 1 - said)), **options)
    return client


@pytest.mark.parametrize(
    "options, status", [({"features": ["member"]}, "FAIL"), ({"keep": ["member"]}, "WARNING")]
)
def test_a_log_that_was_not_randomised_as_claimed_is_caught(options, status):
    def finding(claimed):
        return arms_alike(snapshot_of(logged([0.4, 0.6], claimed, **options).experiment))

    assert finding([0.4, 0.6]).status == HealthcheckStatus.PASS
    found = finding([0.5, 0.5])
    assert found.status.name == status and "member" in found.message
    # 60% of B's people are members and 40% of A's; the standard error is 0.026.
    assert abs(found.table["difference_in_sd"][0]) == pytest.approx(0.4, abs=0.09)


def test_a_column_that_the_arm_caused_does_not_stop_a_sound_log():
    rng = np.random.default_rng(0)
    is_b = rng.random(4000) < 0.5
    log = pd.DataFrame({"arm": np.where(is_b, "B", "A"), "age": rng.normal(size=4000)})
    client = new_client(uniform_strategy(features=["age"]), "AB")
    opened = rng.random(4000) < 0.2 + 0.3 * is_b
    client.attach_log(log.assign(opened=opened, y=rng.normal(opened)), fixed_shares=True)
    assert "opened" in arms_alike(snapshot_of(client.experiment)).message
    assert client.compute_analyses(display=False)[0].subtitle == "Roll out “B”."


def test_our_own_targeting_of_clusters_who_stay_passes_it():
    strategy = top_two_strategy(features=["age"], sticky=True, cluster="home")
    client, rng = new_client(strategy, "AB"), np.random.default_rng(0)
    units = people(0, 3000).assign(home=lambda rows: rows["age"].rank() // 30)
    for size in (1000, 2000, 3000, 3000):
        batch = client.get_next_batch(units[:size], keep=["region"])
        client.attach_outcomes(
            batch.assign(y=rng.normal((batch["arm"] == "B") * (units["age"][:size] - 40)))
        )
    assert arms_alike(snapshot_of(client.experiment)).status == HealthcheckStatus.PASS


def test_an_arm_that_was_closed_to_people_whom_the_log_does_not_name_is_not_ok():
    rng = np.random.default_rng(0)
    member = rng.random(6000) < 0.7
    arm = np.where(member, rng.choice(list("ABC"), 6000), rng.choice(list("AB"), 6000))
    client = new_client(uniform_strategy())
    log = pd.DataFrame({"arm": arm, "propensity": 1 / (2 + member), "y": rng.normal(2 * member)})
    client.attach_log(log)
    statuses = client.estimate_effects()["status"].tolist()
    assert statuses == ["ok", "ok", "closed to people the log does not name"]


def test_a_new_mix_of_people_is_not_called_a_change():
    client, rng = new_client(uniform_strategy(features=["x"]), "AB"), np.random.default_rng(0)
    for number, share in enumerate([0.1, 0.1, 0.9]):
        units = people(number, 2000).assign(x=rng.random(2000) < share)
        batch = client.get_next_batch(units)
        client.attach_outcomes(
            batch.assign(y=rng.normal((batch["arm"] == "B") * (0.5 - units["x"])))
        )
    assert changing_effects(snapshot_of(client.experiment)).status == HealthcheckStatus.PASS
    assert set(client.estimate_effects()["note"]) == {""}


def rotating(level, effect, noise):
    """Eight arms at a time, two of which are replaced in each of 20 batches; and the truth."""
    rng, arm, log = torch.Generator().manual_seed(0), torch.arange(46), []
    for batch in range(20):
        shares = ((arm >= 2 * batch) & (arm < 2 * batch + 8)).double() / 8
        outcomes = level(batch) + effect * arm + noise * normal(rng, RUNS, 160, 1)
        log.append(drawn_batch(rng, shares, outcomes))
    return estimate_arms(log), effect * arm + np.mean([level(batch) for batch in range(20)])


@pytest.mark.parametrize("level", [lambda batch: 0.0, lambda batch: 0.1 * (-1) ** batch])
def test_errors_do_not_pile_up_where_arms_come_and_go(level):
    found, truth = rotating(level, 0.0, 1.0)
    late_less_early = found.value[:, 36:46].mean(1) - found.value[:, :10].mean(1)
    # Plain means of those arms differ by 0.068; by levels handed along the chain, 0.28.
    assert late_less_early.square().mean().sqrt() < 0.068
    assert coverage([end[:, :46] for end in interval(found)], truth).mean() > LEAST_COVERAGE


@pytest.mark.parametrize(
    ("level", "effect"), [(lambda batch: batch / 5, 0.0), (lambda _: 0.0, 0.1)]
)
def test_the_overlaps_tell_better_weeks_from_better_arms(level, effect):
    found, truth = rotating(level, effect, 1.0)
    error = found.value[:, :46] - truth
    late_less_early = error[:, 36:].mean(1) - error[:, :10].mean(1)  # The rise is 3.6.
    assert abs(late_less_early.mean()) < 3 * late_less_early.std() / RUNS**0.5
    assert coverage([end[:, :46] for end in interval(found)], truth).mean() > LEAST_COVERAGE


@pytest.mark.parametrize("kind", ["skewed", "zero-heavy", "partly missing"])
def test_intervals_are_as_narrow_as_regression_adjustments(kind):
    assert np.mean([one_run(kind, 4, 2500, seed)["ratio"] for seed in range(3)]) < 1.05


def test_a_feature_that_names_the_cluster_does_not_hide_its_luck():
    rng, widths = np.random.default_rng(0), []
    units = pd.DataFrame(
        {"unit_id": range(1200), "shop": np.repeat(list("abcdefghijklmnopqrstuvwx"), 50)}
    )
    outcome = rng.normal(np.repeat(rng.normal(size=24), 50))
    for features in ([], ["shop"]):
        client = new_client(uniform_strategy(features=features, cluster="shop"), "AB")
        client.attach_outcomes(client.get_next_batch(units).assign(y=outcome))
        row = client.estimate_effects().iloc[1]
        widths.append(row["difference_high"] - row["difference_low"])
    assert widths[1] == pytest.approx(widths[0])


def test_a_number_is_cut_into_bands_in_their_order():
    client = new_client(uniform_strategy(features=["age"]), "AB")
    rows = run(client, 1, 2000, y=lambda r, g: by_arm()(r, g) + (r["arm"] == "B") * r["age"])
    table = client.estimate_effects(by="age").query("arm == 'B'")
    assert table["age"].iloc[0].startswith("up to") and len(table) == 4
    assert table["difference"].is_monotonic_increasing
    assert table["n_units"].sum() == (rows["arm"] == "B").sum()


def test_a_policy_is_valued_on_every_metric_and_a_ratio_as_a_ratio():
    client, rng = (
        new_client(uniform_strategy(features=["x"]), "AB", status_quo="A"),
        np.random.default_rng(0),
    )
    client.configure_ratio("value", numerator="y", denominator="orders")
    client.configure_optimization(objective="value")
    batch = client.get_next_batch(units := people(0, 8000))
    is_b = batch["arm"] == "B"
    orders = rng.poisson(np.where(is_b, 0.3, 1))
    client.attach_outcomes(
        batch.assign(orders=orders, y=rng.gamma(9 * orders, (50 + 30 * is_b) / 9))
    )
    value = client.estimate_policy_value(lambda units: np.where(units["x"], "B", "A"))
    rows = value.metrics.query("policy == 'your rule'").set_index("metric_name")
    truth = pd.Series({"orders": 0.65, "y": 37, "value": 37 / 0.65})[rows.index]
    assert (abs(rows["mean"] - truth) < (rows["ci_high"] - rows["ci_low"]) * 3.5 / 3.92).all()
    assert set(value.table["metric_name"]) == {"value"}
    # The delta method by hand, on the people who got what the rule gives.
    matched = client.get_log()[is_b == units["x"]]
    ratio = matched["y"].sum() / matched["orders"].sum()
    sem = (matched["y"] - ratio * matched["orders"]).sem() / matched["orders"].mean()
    assert rows["ci_high"]["value"] - rows["ci_low"]["value"] == pytest.approx(3.92 * sem, rel=0.1)
    (point,) = client.estimate_gain_curve(at=[1]).table.itertuples()
    assert abs(point.gain - 30) < (point.gain_high - point.gain_low) * 3.5 / 3.92 < 5
