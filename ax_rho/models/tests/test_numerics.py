"""Any model, on outcomes with no noise, features that repeat each other, and any unit or offset."""

import numpy as np
import pandas as pd
import pytest
import torch

from ax_rho import Prior, real_strategy, uniform_strategy
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import target_of
from ax_rho.models.default import fit_in_time
from ax_rho.models.fitting import linear_belief
from ax_rho.models.low_rank.draws import statistics_of
from ax_rho.models.low_rank.model import low_rank_belief
from ax_rho.models.observed_rows import Rows
from ax_rho.models.tests.reference import F64, normal, seeded
from integration_tests.helpers import new_client

ARMS = list("ABCDEFG")
OUTCOMES = {
    "constant": lambda x, arm, t, rng: 0 * x[:, 0] + 1,
    "by arm": lambda x, arm, t, rng: 1.0 * arm,
    "by batch": lambda x, arm, t, rng: 0 * x[:, 0] + t,
    "changing": lambda x, arm, t, rng: 1.0 * (arm == t) + 1e4 * t,
    "straight": lambda x, arm, t, rng: x[:, 0] * (arm - 2) + x[:, 1],
    "a rule": lambda x, arm, t, rng: 1.0 * ((x[:, 0] > 0) == (arm % 2)),
    "one event": lambda x, arm, t, rng: 1.0 * (np.arange(len(x)) == t - 1),
    "two prices": lambda x, arm, t, rng: np.where(rng.random(len(x)) < 0.02, 1e6, 1.0 * (arm > 0)),
    "heavy": lambda x, arm, t, rng: rng.standard_cauchy(len(x)) ** 3,
    "noisy": lambda x, arm, t, rng: rng.normal(0.2 * arm),
}
FEATURES = {
    "unrelated": lambda x: x,
    "copies": lambda x: x[:, [0, 1, 0, 0, 1, 1]] * [1, 1, 1, -3, 1e6, 1e-6],
    "near copies": lambda x: x[:, :1] + 1e-7 * x,
    "flags that add up": lambda x: np.eye(6)[x.argmax(1)],
    "far from zero": lambda x: x + 1e7 * (np.arange(6) > 1),
}
STRATEGIES = {
    "default": lambda sd, **given: uniform_strategy(**given),
    "linear": lambda sd, **given: uniform_strategy(model="linear", **given),
    "low rank": lambda sd, **given: real_strategy(**given),
    "published": lambda sd, **given: real_strategy(exploration="forced", **given),
    "stated": lambda sd, **given: uniform_strategy(
        prior=Prior(
            noise_variance=1e-9 * sd**2, level=sd**2, shared_slopes=sd**2, arm_slopes=sd**2
        ),
        **given,
    ),
}


def fitted(strategy, outcome, features, unit, offset, seed):
    """The belief after three batches, and the last batch's design."""
    rng, names = np.random.default_rng(seed), [f"x{j}" for j in range(6)]
    client = new_client(STRATEGIES[strategy](abs(unit), features=names), ARMS, seed=seed)
    for t in range(3):
        x = rng.normal(size=(300, 6))
        people = pd.DataFrame(FEATURES[features](x), columns=names)
        batch = client.get_next_batch(people.assign(unit_id=300 * t + np.arange(300)))
        y = OUTCOMES[outcome](x, pd.Index(ARMS).get_indexer(batch["arm"]), t, rng)
        client.attach_outcomes(batch.assign(y=unit * (y + offset)))
    snapshot = snapshot_of(client.experiment)
    return linear_belief(evidence_of(snapshot, target_of("y"))), snapshot.encoding.design(people)


def drawn(seed):
    rng = np.random.default_rng(seed)
    unit, offset = rng.choice([1, -1e-30, 1e-9, 1e12, 1e30]), rng.choice([0, 0, 1e4, -1e10])
    kinds = list(STRATEGIES)[seed % 5], rng.choice(list(OUTCOMES)), rng.choice(list(FEATURES))
    return *map(str, kinds), float(unit), float(offset), seed


CASES = [
    ("published", "one event", "copies", 1e30, 0.0, 33),
    ("published", "one event", "far from zero", -1e-30, -1e10, 118),
    ("stated", "changing", "copies", 1e-9, 0.0, 19),
    *map(drawn, range(20)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: ", ".join(map(str, case)))
def test_every_answer_is_a_number(case):
    belief, design = fitted(*case)
    for answer in (belief, belief.over_run(), belief.ahead()):
        assert answer.predict(design).isfinite().all() and answer.variance(design).isfinite().all()


@pytest.mark.parametrize("strategy", ["default", "linear"])
@pytest.mark.parametrize("outcome", ["straight", "changing", "noisy"])
def test_the_unit_and_offset_do_not_matter(strategy, outcome):
    (plain, design), (other, _) = (
        fitted(strategy, outcome, "copies", *scale, 0) for scale in ((1.0, 0.0), (-1e-20, 1e6))
    )
    found = other.posterior.predict(other.columns(design)) / -1e-20 - 1e6
    error = found - plain.posterior.predict(plain.columns(design))
    assert (error.abs() < 0.1 * plain.variance(design).sqrt()).all()


def clean_rows(units, n_batches):
    """Flags that add up to the constant twice over, each row standing for many units."""
    generator, n_rows = seeded(0), 400 * n_batches
    flags = torch.eye(10, dtype=F64)[normal(generator, n_rows, 10).argmax(1)]
    design, arm = torch.cat([flags[:, :1] ** 0, flags, 1 - flags], 1), torch.arange(n_rows) % 8
    slopes = normal(generator, 8, 2) @ normal(generator, 2, 21)
    outcome, batch = (design * slopes[arm]).sum(1), torch.arange(n_rows) // 400
    return Rows(design, arm, outcome, torch.full_like(outcome, units / n_rows), batch, 8), slopes


@pytest.mark.parametrize(("units", "n_batches"), [(1e4, 3), (1e9, 3), (1e9, 20)])
@pytest.mark.parametrize("low_rank", [False, True])
def test_very_many_clean_outcomes_on_collinear_columns(units, n_batches, low_rank):
    rows, slopes = clean_rows(units, n_batches)
    belief = low_rank_belief(rows, seeded(0)) if low_rank else fit_in_time(statistics_of(rows))
    means = rows.design @ slopes.T
    assert (belief.predict(rows.design) - means).abs().max() < 0.01 * means.std()
    assert not belief.has_changed
