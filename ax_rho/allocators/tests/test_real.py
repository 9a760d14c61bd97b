from dataclasses import replace

import pytest
import torch

from ax_rho.allocators.interface import NextBatch, with_floor
from ax_rho.allocators.real import Real
from ax_rho.allocators.real_forced import GapFilterPolicy
from ax_rho.allocators.real_sampling import FactorSamplingPolicy
from ax_rho.models.belief import LinearBelief
from ax_rho.models.low_rank.draws import linear_posterior
from ax_rho.models.low_rank.enhancement import is_small
from ax_rho.models.low_rank.model import CHAIN, low_rank_belief, section
from ax_rho.models.low_rank.tests.problems import contexts, low_rank_matrix, observe, randn, seeded


def plan(rows, allocator=None, **details):
    """The plan for a batch of 100 that follows `rows`."""
    allocator, generator = allocator or Real(), seeded(len(rows))
    known = rows.design.new_zeros(rows.n_arms, rows.design.shape[1])
    given = {"live": torch.ones(rows.n_arms, dtype=torch.bool), "batches_left": None} | details
    small = is_small(*known.shape, None)

    def fit():
        if small:
            return LinearBelief(linear_posterior(rows))
        return low_rank_belief(rows, generator, memory=section(details.get("memory", {}), CHAIN))

    batch = NextBatch(**given, n_units=100, known=known, fit=fit, draw_sample=None)
    if allocator.exploration == "posterior" and not len(rows):
        return batch.even_plan()
    if allocator.exploration == "posterior" and small:
        return allocator.plan_on_belief(batch, generator)
    by_batch = {label: rows.subset(rows.batch == label) for label in rows.batch.unique().tolist()}
    return allocator.plan_on_rows(batch, by_batch)


def play(allocator, matrix, n_batches, size=100):
    """Each batch's plan, and its regret as a share of uniform assignment's."""
    generator = seeded()
    rows = observe(generator, 0 * matrix, n_batches * size, n_batches=n_batches)
    memory, plans, regret = {}, [], []
    for label in range(n_batches):
        seen, now = rows.subset(slice(0, label * size)), slice(label * size, (label + 1) * size)
        reports = [(i, past.diagnostics) for i, past in enumerate(plans)]
        left = n_batches - label
        plans.append(plan(seen, allocator, memory=memory, batches_left=left, reports=reports))
        memory = plans[-1].memory or memory
        chances = with_floor(plans[-1].policy.log_weights(rows.design[now], None), 1e-3)
        rows.arm[now] = torch.multinomial(chances, 1, generator=generator)[:, 0]
        means = rows.design[now] @ matrix.T
        rows.outcome[now] += means.gather(1, rows.arm[now, None])[:, 0]
        lost = means.amax(1, keepdim=True) - means
        regret.append(float((chances * lost).sum() / lost.mean(1).sum()))
    return plans, torch.tensor(regret)


def test_both_explorations_learn_and_the_default_earns_more():
    matrix = 2 * low_rank_matrix(seeded(1), 40, 80)
    plans, default = play(Real(), matrix, 24)
    published_plans, published = play(Real(exploration="forced"), matrix, 24)
    assert default[0] == pytest.approx(1) == published[0]
    assert default[-5:].mean() < 0.05 and published[-5:].median() < 0.15
    assert default.sum() < 0.7 * published.sum()
    assert plans[1].diagnostics["open_arms"] < plans[-1].diagnostics["open_arms"] == 40
    forced = [past.diagnostics["forced"] for past in published_plans]
    assert sum(forced[:5]) >= 4 and sum(forced[10:]) <= 2


@pytest.mark.parametrize("exploration", ["posterior", "forced"])
@pytest.mark.parametrize("shape", [(2, 2), (3, 15), (12, 1)])
def test_too_few_arms_or_features_for_low_rank(exploration, shape):
    _, regret = play(Real(exploration=exploration), randn(seeded(2), *shape), 8)
    assert regret[-3:].median() < 0.1


def random_policy(generator, n_arms=8, spread=0.7):
    roots = 0.4 * randn(generator, n_arms, 2, 2)
    return FactorSamplingPolicy(
        mean=0.5 * randn(generator, n_arms, 5),
        directions=torch.linalg.qr(randn(generator, 5, 2)).Q,
        covariance=roots @ roots.mT,
        outside_variance=0.05 * randn(generator, n_arms).square(),
        open_arms=torch.arange(n_arms) > 0,
        spread=spread,
    )


def test_probabilities_match_thompson_draws():
    generator = seeded()
    policy, design = random_policy(generator), contexts(generator, 6, 5)
    outside = torch.eye(5) - policy.directions @ policy.directions.T
    full = policy.directions @ policy.covariance @ policy.directions.T
    full = full + policy.outside_variance[:, None, None] * outside
    noise = torch.linalg.cholesky(full) @ randn(generator, 8, 5, 50_000)
    scores = design @ (policy.mean[..., None] + policy.spread * noise)[1:]
    expected = torch.nn.functional.one_hot(scores.argmax(0) + 1, 8).double().mean(1)
    actual = policy.log_weights(design, None).softmax(-1)
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


def test_a_units_probabilities_depend_on_its_own_row_alone():
    generator = seeded()
    policy, design = random_policy(generator, 30), contexts(generator, 40, 5)
    allowed = randn(generator, 40, 30) > -0.5
    alone = [
        policy.log_weights(*row) for row in zip(design.split(1), allowed.split(1), strict=True)
    ]
    torch.testing.assert_close(policy.log_weights(design, allowed), torch.cat(alone))
    assert policy.log_weights(design[:0], None).shape == (0, 30)


def test_arms_not_yet_open_serve_units_that_have_no_other():
    policy = replace(random_policy(seeded()), open_arms=torch.arange(8) > 1, spread=1e-3)
    design = contexts(seeded(1), 20, 5)
    allowed = (torch.arange(8) < 2).expand(20, 8)
    weights = policy.log_weights(design, allowed)
    assert weights.isfinite().all()
    assert torch.equal(weights[:, :2].argmax(1), (design @ policy.mean[:2].T).argmax(1))


def test_useless_features_do_not_keep_arms_closed():
    generator = seeded()
    matrix = torch.zeros(40, 30, dtype=torch.float64)
    matrix[:, 0] = randn(generator, 40)
    rows = observe(generator, matrix, 200)
    assert plan(rows).policy.open_arms.all()


def test_the_gap_filter_overrules_the_all_sample_estimate():
    forced, overall = torch.tensor([[[3.0], [2.5], [0.0]], [[1.0], [2.0], [9.0]]]).double()
    unit = torch.ones(1, 1).double()
    picks = [GapFilterPolicy(forced, overall, gap).log_weights(unit, None) for gap in (0.1, 1, 5)]
    assert [int(pick.argmax()) for pick in picks] == [0, 1, 2]
    only_last = torch.tensor([[False, False, True]])
    assert GapFilterPolicy(forced, overall, 0.1).log_weights(unit, only_last)[0, 2] == 0


def test_a_short_horizon_explores_less():
    generator = seeded()
    rows = observe(generator, low_rank_matrix(generator), 400)
    plans = (plan(rows, batches_left=n) for n in (2, 100, None))
    tops = [p.policy.log_weights(rows.design, None).softmax(-1).amax(-1).mean() for p in plans]
    assert tops[0] > tops[1] > tops[2]


@pytest.mark.parametrize("exploration", ["posterior", "forced"])
def test_a_large_fit_is_reused_only_while_nothing_speaks_against_it(exploration):
    generator, allocator = seeded(), Real(exploration=exploration)
    rows = observe(generator, low_rank_matrix(generator, 10, 40), 7000, n_batches=35)
    reports = [(label, {"forced": 1}) for label in range(35)]
    memory = plan(rows.subset(slice(6000)), allocator, reports=reports).memory
    soon = rows.subset(slice(6200))

    def refits(rows, **details):
        return bool(plan(rows, allocator, memory=memory, reports=reports, **details).memory)

    corrected, moved = (
        soon.outcome.clone(),
        soon.outcome + 5.0 * (soon.batch == 30) * (soon.arm < 5),
    )
    corrected[[0, 1]] = corrected[[1, 0]]
    assert not refits(soon) and refits(rows) and refits(soon, live=torch.arange(10) > 0)
    assert refits(replace(soon, outcome=corrected)) and refits(replace(soon, outcome=moved))
    assert refits(soon.subset(soon.batch != 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exploration": "greedy"}, "exploration is 'greedy'"),
        ({"rank": 0}, "rank is 0"),
        ({"rank": 2.5}, "rank is 2.5"),
        ({"noise_variance": float("nan")}, "noise_variance is nan"),
        ({"gap": 1.0}, "gap applies only"),
        ({"exploration": "forced", "penalty": -1}, "penalty is -1"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Real(**options)


def test_a_run_too_short_for_its_arms_leaves_some_closed():
    generator = seeded()
    rows = observe(generator, low_rank_matrix(generator, 400, 10), 3000)
    short, long = (plan(rows, batches_left=n).policy.open_arms for n in (5, 5000))
    assert 50 < short.sum() < 200 and long.all()
