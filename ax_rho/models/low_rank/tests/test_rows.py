"""Condensed rows, and change in the arms' levels."""

from dataclasses import replace

import pytest
import torch

from ax_rho.models.low_rank.condense import condensed
from ax_rho.models.low_rank.enhancement import real_estimate
from ax_rho.models.low_rank.levels import timeline_of
from ax_rho.models.low_rank.sampler import fit_low_rank
from ax_rho.models.low_rank.tests.problems import low_rank_matrix, observe, randn, seeded
from ax_rho.models.observed_rows import joined
from ax_rho.models.statistics import gram_by_arm


def one_batch(n_rows=3000):
    """Uneven weights, a rare arm, and columns that repeat or never vary."""
    generator = seeded()
    rows = observe(generator, low_rank_matrix(generator, 8, 9), n_rows, n_batches=1)
    rows.design[:, 1], rows.design[:, 2] = rows.design[:, 3], 0
    rows.arm[5:] %= 7
    weight, key = (
        (0.3 * randn(generator, n_rows)).exp(),
        torch.randperm(n_rows, generator=generator),
    )
    return replace(rows, outcome=1e6 * rows.outcome + 1e7, weight=weight, key=key)


def products(rows):
    columns = torch.cat([rows.design, rows.outcome[:, None] / 1e6], 1)
    return gram_by_arm(columns, rows.arm, rows.n_arms, rows.weight)


def test_condensed_rows_keep_each_halfs_sums():
    rows = one_batch()
    few = condensed(rows)
    assert len(few) <= 7 * 2 * 10 + 5 and (few.design[:, 0] == 1).all()
    for found, parity in zip(few.halves(), (0, 1), strict=True):
        torch.testing.assert_close(products(found), products(rows.subset(rows.key % 2 == parity)))
    torch.testing.assert_close(few.digest, rows.digest, rtol=1e-10, atol=0)


def test_condensing_in_parts_gives_the_same_rows():
    rows = one_batch()
    parts = [condensed(rows.subset(index)) for index in rows.key.argsort().split(1490)]
    whole, pieced = (
        found.subset((found.arm * 10**4 + found.key).argsort())
        for found in (condensed(rows), condensed(joined(parts)))
    )
    torch.testing.assert_close(whole.design, pieced.design, atol=1e-5, rtol=0)
    torch.testing.assert_close(whole.outcome, pieced.outcome)


def test_fits_to_condensed_rows_match_those_to_all():
    generator = seeded()
    rows = observe(generator, low_rank_matrix(generator, 12, 10), 6000, n_batches=1)
    few = condensed(replace(rows, key=torch.arange(6000)))
    assert real_estimate(few).basis.shape[1] == 2
    whole, quick = (fit_low_rank(given, seeded()) for given in (rows, few))
    assert quick.noise_variance == pytest.approx(whole.noise_variance, rel=0.01)
    assert (quick.belief.mean - whole.belief.mean).abs().max() < 0.03


def test_a_moved_level_is_found_and_steady_ones_are_left_alone():
    generator = seeded()
    matrix = low_rank_matrix(generator, 10, 8)
    rows = observe(generator, matrix, 6000, n_batches=12)
    assert not timeline_of(rows, matrix).drift.anything_moved

    moved = replace(rows, outcome=rows.outcome + (rows.arm == 3) * (rows.batch >= 8))
    mean = fit_low_rank(moved, generator).belief.mean
    found = timeline_of(moved, mean)
    now = mean[:, 0] + found.now.shift
    assert float(now[3] - now[4:].mean()) == pytest.approx(1, abs=0.2)
    assert found.drift.effects_changed
