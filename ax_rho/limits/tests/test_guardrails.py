import numpy as np
import pytest
import torch
from scipy import stats

from ax_rho import uniform_strategy
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.batch.terms import batch_ways, protection_of
from ax_rho.data.people import PeopleReader
from ax_rho.decision.bounds import guardrails_of
from ax_rho.models.tests.reference import F64
from integration_tests.helpers import by_arm, new_client, people, run

ONE = torch.ones(1, dtype=F64)


def after(n_batches, size, constraint, z, arms="AB", **options):
    """The snapshot, the next batch's people, and the rows so far."""
    client = new_client(uniform_strategy(**options), arms, constraints=[constraint], status_quo="A")
    rows = run(client, n_batches, size, y=by_arm(), z=z) if n_batches else None
    snapshot = snapshot_of(client.experiment)
    return snapshot, PeopleReader.of(snapshot).read(people(9, size)), rows


def terms_for(snapshot, crowd):
    return batch_ways(snapshot, crowd, [], 0.1, protection_of(snapshot, snapshot.next_index))[0]


def excess_under(guardrail, crowd, rule):
    rows = guardrail.by_person(crowd.design), crowd.size / len(crowd), rule(crowd)
    return np.add(guardrail.interval(*rows), guardrail.check(rule, crowd, rule(crowd)))


def all_b(others):
    return torch.tensor([0, 1], dtype=F64).expand(len(others), 2)


def harms_the_old(rows, rng):
    return rng.normal(10 - 6.0 * (rows["arm"] == "B") * (rows["age"] > 50), 1)


@pytest.mark.parametrize("kept", [30_000, 1000])
def test_an_arm_is_judged_on_the_people_whom_the_plan_gives_it(kept, monkeypatch):
    monkeypatch.setattr("ax_rho.inference.exposure.CHECKED_UNITS", kept)
    options = {"features": ["age"], "model": "linear", "protect": False}
    snapshot, crowd, _ = after(1, 4000, "z >= baseline", harms_the_old, **options)
    (guardrail,) = guardrails_of(snapshot)

    def old_only(others):
        return torch.stack([~(old := others.design[:, 1] > 1.1), old], 1).double()

    truth, (least, most) = (
        6 * old_only(crowd)[:, 1].mean(),
        excess_under(guardrail, crowd, old_only),
    )
    assert least < truth < most < truth + 0.3
    by_model = guardrail.by_person(crowd.design), crowd.size / len(crowd), old_only(crowd)
    assert guardrail.interval(*by_model)[1] < truth


def test_a_bound_is_for_the_people_at_hand():
    def z(rows, rng):
        return rng.normal(10 - 2.0 * (rows["arm"] == "B") * rows["x"], 1)

    snapshot, crowd, _ = after(1, 4000, "z >= 0.9 * baseline", z, features=["x"], protect=False)
    for harm, some in enumerate((crowd.design[:, 1] < 0.01, crowd.design[:, 1] > 0.01)):
        least, most = excess_under(*guardrails_of(snapshot), crowd.take(some), all_b)
        assert least < 2 * harm - 1 < most < least + 0.3


def test_the_bound_on_a_plain_difference_is_the_textbook_one():
    snapshot, _, rows = after(1, 2000, "z >= baseline", by_arm(A=5, B=5), protect=False)
    z = snapshot.batches[0].parts[0].outcome("z")
    test = stats.ttest_ind(z[rows["arm"] == "A"], z[rows["arm"] == "B"], equal_var=False)
    least, most = guardrails_of(snapshot)[0].by_arm()
    assert (least[1], most[1]) == pytest.approx(tuple(test.confidence_interval(0.98)), abs=0.002)


def test_no_event_in_a_pilot_leaves_about_the_binomial_bound():
    snapshot, crowd, _ = after(1, 2000, "z <= 0.002", lambda rows, _: 0.0 * rows["x"])
    most = guardrails_of(snapshot)[0].by_arm()[1] + 0.002
    mid_p = 1 - 0.02 ** (1 / np.array([1600, 400]))
    np.testing.assert_allclose(most, mid_p, rtol=0.05)
    assert not terms_for(snapshot, crowd).guardrails


def test_a_cut_is_the_tangent_of_the_bound():
    z = by_arm(A=10, B=9, C=8.5)
    snapshot, _, _ = after(2, 900, "z >= 9.7", z, "ABC", protect=False)
    (bound,), at = guardrails_of(snapshot), torch.tensor([[0.3, 0.3, 0.4]], dtype=F64)
    move = 1e-6 * torch.tensor([[-3.0, 1.0, 2.0]], dtype=F64)
    change = bound.interval(None, ONE, at + move)[1] - bound.interval(None, ONE, at)[1]
    assert float(move @ bound.cut(None, ONE, at).values) == pytest.approx(change, rel=1e-4)


def test_the_first_batch_is_a_pilot():
    snapshot, crowd, _ = after(0, 1000, "z >= 0.9 * baseline", None, "ABC", pilot_share=0.3)
    terms = terms_for(snapshot, crowd)
    assert terms.even.tolist() == pytest.approx([0.7, 0.15, 0.15]) and not terms.guardrails


@pytest.mark.parametrize(("pilot_share", "second"), [(0.2, 0.4), (0.008, 0.04)])
def test_exposure_widens_by_steps(pilot_share, second):
    z = by_arm(A=100, B=100, C=100)
    snapshot, crowd, _ = after(1, 5000, "z >= 0.9 * baseline", z, "ABC", pilot_share=pilot_share)
    assert float(terms_for(snapshot, crowd).even[0]) == pytest.approx(1 - second, abs=2e-3)


def test_an_arm_that_is_shown_to_harm_has_no_part_in_a_pilot():
    snapshot, crowd, _ = after(1, 300, "z >= baseline", by_arm(A=10, B=10, C=5), "ABC")
    terms = terms_for(snapshot, crowd)
    assert terms.even.tolist() == pytest.approx([0.8, 0.2, 0]) and not terms.guardrails
