import numpy as np
import pytest
import torch
from scipy import stats

from ax_rho import uniform_strategy
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.data.people import PeopleReader
from ax_rho.data.population import mean_context
from ax_rho.inference.drift import DriftPrior, forecast
from ax_rho.inference.exposure import estimate_exposure
from ax_rho.limits.guardrails import guardrails_for, logged_bounds
from ax_rho.limits.logged_bound import LEVEL_WANDERS, LEVEL_WILD_SHARE, LEVEL_WOBBLES
from ax_rho.limits.protection import batch_limits
from ax_rho.models.tests.reference import F64
from integration_tests.helpers import by_arm, new_client, people, run

ONE = torch.ones(1, dtype=F64)


def after(n_batches, size, constraint, z, arms="AB", **options):
    """The snapshot, the next batch's people, and the rows so far."""
    client = new_client(uniform_strategy(**options), arms, constraints=[constraint], status_quo="A")
    rows = run(client, n_batches, size, y=by_arm(), z=z) if n_batches else None
    snapshot = snapshot_of(client.experiment)
    return snapshot, PeopleReader.of(snapshot).read(people(9, size)), rows


def bound_of(snapshot, crowd, **how):
    return logged_bounds(snapshot, guardrails_for(snapshot, crowd)[0], **how)[0]


def harms_the_old(rows, rng):
    return rng.normal(10 - 6.0 * (rows["arm"] == "B") * (rows["age"] > 50), 1)


def test_an_arm_is_estimated_on_the_people_whom_the_plan_gives_it():
    snapshot, crowd, _ = after(1, 4000, "z >= 9", harms_the_old, features=["age"], protect=False)

    def effect_of_b(gets_b):
        def rule(others):
            return torch.stack([~(b := gets_b(others.design[:, 1])), b], 1).double()

        plan = rule, crowd.mean(rule(crowd))
        found = estimate_exposure(snapshot, (("z", 1.0),), mean_context(snapshot), plan)
        return float(found.estimates.value[found.rule[1]] - found.estimates.value[-2])

    assert effect_of_b(lambda z: z > 1.1) == pytest.approx(-6, abs=0.25)
    assert effect_of_b(lambda z: z < 0.9) == pytest.approx(0, abs=0.1)


def test_logged_units_are_weighted_to_resemble_the_people_at_hand():
    def z(rows, rng):
        return rng.normal(10 - 2.0 * (rows["arm"] == "B") * rows["x"], 1)

    snapshot, crowd, _ = after(1, 4000, "z >= 0.9 * baseline", z, features=["x"], protect=False)
    for context, harm in (crowd.design.amin(0), 0), (crowd.design.amax(0), 2):
        expected = bound_of(snapshot, crowd, context=context).expected
        assert float(expected[1] - expected[0]) == pytest.approx(harm, abs=0.15)


def test_the_margin_of_a_plain_difference_is_the_textbook_one():
    snapshot, crowd, rows = after(1, 2000, "z >= baseline", by_arm(A=5, B=5), protect=False)
    z = snapshot.batches[0].parts[0].outcome("z")
    test = stats.ttest_ind(z[rows["arm"] == "A"], z[rows["arm"] == "B"], equal_var=False)
    bound = bound_of(snapshot, crowd)
    margin = (bound.by_arm()[1] - bound.expected).square() - bound.drift.square()
    found = float(bound.expected[1] + margin[1].sqrt())
    assert found == pytest.approx(test.confidence_interval(0.99).high, abs=0.003)


def test_no_event_in_a_pilot_leaves_about_the_exact_binomial_bound():
    snapshot, crowd, _ = after(1, 2000, "z <= 0.002", lambda rows, _: 0.0 * rows["x"])
    most = bound_of(snapshot, crowd, advice=True).by_arm()[1] + 0.002
    exact = stats.beta.isf(0.005, 1, [1600, 400])
    np.testing.assert_allclose(most, exact, rtol=0.25)
    assert batch_limits(snapshot, crowd, [], 0.1).unprotected_share == pytest.approx(0.2)


def test_a_cut_is_the_tangent_of_the_bound():
    z = by_arm(A=10, B=9, C=8.5)
    snapshot, crowd, _ = after(2, 900, "z >= 9.7", z, "ABC", protect=False)
    bound, at = bound_of(snapshot, crowd), torch.tensor([[0.3, 0.3, 0.4]], dtype=F64)
    move = 1e-6 * torch.tensor([[-3.0, 1.0, 2.0]], dtype=F64)
    change = bound.excess(None, ONE, at + move) - bound.excess(None, ONE, at)
    assert float(move @ bound.cut(None, ONE, at).values) == pytest.approx(change, rel=1e-4)


def test_a_steady_series_is_pooled_and_a_moving_one_is_followed():
    values = np.array([[1.0, 0, 0], [3, 0, 5], [2, 0, 10], [2, 20, 15]])
    prior = DriftPrior(np.array([1e-8, 0.003, 0.003]), np.full(3, 3.0), *np.full((2, 3), 0.002))
    mean, most = forecast(values, np.ones((4, 3)), prior, 0.1)
    assert (mean[0], most[0]) == pytest.approx((2, 2 + stats.norm.isf(0.1) / 2), abs=0.02)
    assert mean[1] > 19 and 17 < mean[2] < 20 < most[2]


def test_forecasts_are_passed_no_more_often_than_their_risk():
    rng = np.random.default_rng(0)
    step = 0.5 * rng.lognormal(size=2000)
    truth = (step * (rng.normal(size=2000) + rng.normal(size=(5, 2000)))).cumsum(0)
    seen = truth[:4] + rng.normal(size=(4, 2000))
    prior = DriftPrior(*np.full((4, 2000), [[0.5], [0.5], [0.2], [0.001]]))
    _, most = forecast(seen, np.ones_like(seen), prior, 0.05)
    assert 0.02 < (truth[4] > most).mean() < 0.06


@pytest.mark.parametrize("wanders", [False, True])
@pytest.mark.parametrize("n_batches", [2, 3, 6])
def test_levels_that_agree_by_chance_do_not_prove_the_level_still(wanders, n_batches):
    rng = np.random.default_rng(n_batches)
    shocks = rng.uniform(0.1, 0.6, 2000) * rng.normal(size=(n_batches + 1, 2000))
    truth = shocks.cumsum(0) if wanders else shocks
    seen = rng.normal(truth[:-1], 0.05)
    prior = np.full((4, 2000), [[0.05], [2 * LEVEL_WILD_SHARE], [LEVEL_WANDERS], [LEVEL_WOBBLES]])
    _, most = forecast(seen, np.full_like(seen, 0.05**2), DriftPrior(*prior), 0.01)
    assert (truth[-1] > most).mean() < 0.02


def test_the_first_batch_is_a_pilot():
    snapshot, crowd, _ = after(0, 1000, "z >= 0.9 * baseline", None, "ABC", pilot_share=0.3)
    terms = batch_limits(snapshot, crowd, [], 0.1)
    assert terms.even.tolist() == pytest.approx([0.7, 0.15, 0.15])
    assert terms.unprotected_share == pytest.approx(0.3) and not terms.guardrails


@pytest.mark.parametrize(("pilot_share", "second"), [(0.2, 0.4), (0.008, 0.04)])
def test_exposure_widens_by_steps(pilot_share, second):
    z = by_arm(A=100, B=100, C=100)
    snapshot, crowd, _ = after(1, 5000, "z >= 0.9 * baseline", z, "ABC", pilot_share=pilot_share)
    assert float(batch_limits(snapshot, crowd, [], 0.1).even[0]) == pytest.approx(
        1 - second, abs=2e-3
    )


def test_an_arm_that_is_shown_to_harm_has_no_part_in_a_pilot():
    z = by_arm(A=10, B=10, C=5)
    snapshot, crowd, _ = after(1, 300, "z >= baseline", z, "ABC")
    assert batch_limits(snapshot, crowd, [], 0.1).pilot is None
    assert batch_limits(snapshot, crowd, [], 0.1).even.tolist() == pytest.approx([0.8, 0.2, 0])
