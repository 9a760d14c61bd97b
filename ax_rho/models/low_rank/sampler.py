"""The low-rank posterior: run the sampler, adapt its rank, and collect draws."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from ax_rho.linalg import pad_to
from ax_rho.models.low_rank import gibbs
from ax_rho.models.low_rank.arm_rows import normal
from ax_rho.models.low_rank.draws import DrawnBelief
from ax_rho.models.low_rank.enhancement import real_estimate
from ax_rho.models.low_rank.gibbs import BasisSampler, Chain, Conditional
from ax_rho.models.low_rank.rotated import RotatedRows
from ax_rho.models.observed_rows import Rows
from ax_rho.models.posterior import Posterior

LARGEST_RANK = 40
SPARE_FACTORS = 3
# A factor is found once the data say this many times more about its direction than the prior.
FOUND = 2.0
# Sweeps are many while rows are few beside the unknowns, which is when the chain mixes slowly.
LEAST_SWEEPS, THOROUGH_SWEEPS, MOST_SWEEPS = 4, 12, 20
FEW_ROWS_PER_UNKNOWN = 0.4
COLD_SWEEPS = 30
NEAR_GROWTH = 1.8  # A chain needs no burn-in until the rows have grown by this factor.
KEPT_SWEEPS = 8
LEAST_DRAWS, MOST_DRAWS, DRAWN_NUMBERS = 32, 256, 1 << 20


@dataclass(frozen=True)
class LowRankFit:
    belief: DrawnBelief
    chain: Chain
    noise_variance: float
    # Rows that it takes to learn one more arm: few once the factors explain the arms.
    rows_per_arm: float
    n_units: float

    @property
    def memory(self) -> dict[str, Tensor]:
        """What the next fit starts from, and what REAL plans with besides the belief."""
        like = self.chain.noise_variance
        return {field.name: getattr(self.chain, field.name) for field in fields(Chain)} | {
            "directions": self.chain.directions,
            "rows_per_arm": like.new_tensor(self.rows_per_arm),
            "n_units": like.new_tensor(self.n_units),
        }

    def summary(self, drifts: bool = True) -> Posterior:
        """The draws as shared factors: their mean and covariance, without a matrix for each arm."""
        mean, deviations = self.belief.mean, self.belief.deviations
        outcome_unit = self.noise_variance / self.chain.noise_variance
        return Posterior(
            mean=mean,
            own=mean.new_zeros(*mean.shape, 0),
            shared=deviations.mT / deviations.shape[1] ** 0.5,
            noise_variance=torch.full_like(mean[:, 0], self.noise_variance),
            batch_variance=self.chain.batch_variance * outcome_unit * drifts,
        )


def _cold_chain(rows: Rows, data: RotatedRows, rank: int | None) -> Chain:
    """A start from the REAL estimator."""
    basis = rows.design.new_zeros(data.n_columns, 0)
    variance, noise = basis.new_zeros(0), 1.0
    if len(rows) > 1:
        estimate = real_estimate(rows, rank=rank)
        basis = estimate.basis
        factors = estimate.belief.mean @ basis / data.scale
        variance = (factors - factors.mean(0)).square().mean(0)
        noise = min(1.0, estimate.noise_variance / data.scale**2 + 1 / data.n_units)
    return Chain(
        basis=basis,
        arm_variance=torch.cat([basis.new_ones(1), variance + gibbs.FACTOR_GUESS]),
        shared_variance=basis.new_tensor(gibbs.SHARED_GUESS),
        batch_variance=basis.new_tensor(1.0),
        noise_variance=basis.new_tensor(noise),
        remainder_ratio=gibbs.remainder_grid(data)[0][0],
        trait_ratio=basis.new_ones(()),
    )


def _warm_chain(memory: dict[str, Tensor], data: RotatedRows) -> Chain:
    names = {field.name for field in fields(Chain)} & memory.keys()
    chain = Chain(**{name: memory[name].to(data.table) for name in names})
    # A ratio on today's grid lets the first sweep share its Gram matrix with the later ones.
    ratios, _ = gibbs.remainder_grid(data)
    nearest = ratios[(ratios / chain.remainder_ratio).log().abs().argmin()]
    basis = pad_to(chain.basis, data.n_columns, chain.basis.shape[1])
    return replace(chain, basis=basis, remainder_ratio=nearest)


def _found(data: RotatedRows, chain: Chain, law: Conditional) -> Tensor:
    """Which factors have a direction that the data pin down, (rank,)."""
    information = (law.precision * data.energy) @ law.arm_mean[data.arm, 1:].square()
    return information > FOUND * data.n_columns**2


def _resized(chain: Chain, rank: int, generator: torch.Generator) -> Chain:
    """Drop the weakest factors, or add some in random new directions."""
    n_columns, have = chain.basis.shape
    if rank <= have:
        return replace(
            chain, basis=chain.basis[:, :rank], arm_variance=chain.arm_variance[: rank + 1]
        )
    fresh = normal(generator, chain.basis, n_columns, rank - have)
    fresh = torch.linalg.qr(torch.cat([chain.basis, fresh], 1)).Q[:, have:]
    variance = pad_to(chain.arm_variance, rank + 1, value=float(chain.factor_guess) / 4)
    return replace(chain, basis=torch.cat([chain.basis, fresh], 1), arm_variance=variance)


def draw_matrices(
    data: RotatedRows,
    kept: list[tuple[Chain, Conditional]],
    n_draws: int,
    generator: torch.Generator,
) -> DrawnBelief:
    """Draws of the whole matrix, in antithetic pairs around each kept state's exact mean.

    A prior draw b of an arm's row, remainder included, becomes a posterior one by Matheron's
    rule: `b + X' diag(ratio / (1 + ratio * energy)) (y + noise - X b)`, on its rotated rows X.
    """
    n_columns, like = data.n_columns, data.table
    pairs = n_draws // (2 * len(kept))
    # For each state, slot 0 is the conditional mean and the rest are deviations from it.
    matrices, effects, gains, noises = [], [], [], []
    for chain, law in kept:
        arm_noise, common_noise = law.deviations(pairs, generator)
        common = torch.cat([law.common_mean[:, None], common_noise], 1).T
        matrix = torch.cat([law.arm_mean[..., None], arm_noise], -1).mT @ chain.directions.T
        matrix += common[:, :n_columns]
        remainder_sd = (chain.remainder_ratio * chain.noise_variance).sqrt()
        matrix[:, 1:] += remainder_sd * normal(generator, like, data.n_arms, pairs, n_columns)
        noise = normal(generator, like, len(like), pairs) * chain.noise_variance.sqrt()
        matrices.append(matrix)
        effects.append(common[:, n_columns:])
        noises.append(torch.cat([data.table[:, -1:], noise], 1))
        gain = chain.remainder_ratio * data.weights(float(chain.remainder_ratio))
        gains.append(gain[:, None].expand(-1, 1 + pairs))
    drawn, effect = torch.cat(matrices, 1), torch.cat(effects)
    targets = torch.cat(noises, 1) - data.table[:, n_columns:-1] @ effect.T
    by_arm = (part.split(data.sizes) for part in (data.design, targets, torch.cat(gains, 1)))
    for matrix, design, target, gain in zip(drawn, *by_arm, strict=True):
        matrix.addmm_((torch.addmm(target, design, matrix.T, alpha=-1) * gain).T, design)
    drawn[..., 0] += effect @ data.batch_share
    drawn = drawn.mul_(data.scale).unflatten(1, (len(kept), 1 + pairs))
    mean = drawn[:, :, 0].mean(1)
    between, within = drawn[:, :, :1] - mean[:, None, None], drawn[:, :, 1:]
    mean[:, 0] += data.centre
    return DrawnBelief(mean, torch.stack([between + within, between - within], 3).flatten(1, 3))


def _rows_per_arm(data: RotatedRows, chain: Chain, law: Conditional) -> float:
    """An arm's unknowns: its effect, its factors, and the share of columns that those miss."""
    found = _found(data, chain, law)
    unexplained = chain.remainder_variance + chain.arm_variance[1:][~found].sum()
    explained = chain.arm_variance[0] + chain.arm_variance[1:][found].sum()
    return float(1 + found.sum() + data.n_columns * unexplained / (unexplained + explained))


def fit_low_rank(
    rows: Rows,
    generator: torch.Generator,
    *,
    rank: int | None = None,
    noise_variance: float | None = None,
    memory: dict[str, Tensor] | None = None,
    traits: Tensor | None = None,
) -> LowRankFit:
    """The posterior given at least one row; `memory` comes from an earlier fit of fewer rows."""
    data = RotatedRows(rows, traits)
    # A chain that met the same random numbers at every fit would stop moving.
    seed = int(torch.randint(1 << 62, (), generator=generator)) + round(rows.n_units)
    generator = torch.Generator().manual_seed(seed)
    if memory:
        chain = _warm_chain(memory, data)
        unknowns = len(chain.arm_variance) * (data.n_arms + data.n_columns)
        scarcity = min(1.0, FEW_ROWS_PER_UNKNOWN * unknowns / data.n_units)
        is_near = rows.n_units <= NEAR_GROWTH * memory.get("n_units", 0)
        least = LEAST_SWEEPS if is_near else THOROUGH_SWEEPS
        n_sweeps = max(least, round(MOST_SWEEPS * scarcity**2))
    else:
        chain, n_sweeps = _cold_chain(rows, data, rank), COLD_SWEEPS
    known_noise = None if noise_variance is None else noise_variance / data.scale**2
    side = min(data.n_arms, data.n_columns)
    most = min(LARGEST_RANK, side // 2) if rank is None else min(rank, side)
    if rank is not None:
        chain = _resized(chain, most, generator)

    law = Conditional(data, chain)
    sampler = None
    kept = []
    stride = max(1, n_sweeps // (2 * KEPT_SWEEPS))
    for left in reversed(range(n_sweeps)):
        sampler = sampler or BasisSampler(data, float(chain.remainder_ratio))
        wanted = min(most, int(_found(data, chain, law).sum()) + SPARE_FACTORS)
        chain = gibbs.sweep(data, chain, law, sampler, known_noise, generator)
        if rank is None:
            chain = _resized(chain, wanted, generator)
        law = Conditional(data, chain)
        if left % stride == 0 and left < stride * KEPT_SWEEPS:
            kept.append((chain, law))
    n_draws = min(MOST_DRAWS, max(LEAST_DRAWS, DRAWN_NUMBERS // (data.n_arms * data.n_columns)))
    return LowRankFit(
        belief=draw_matrices(data, kept, n_draws, generator),
        chain=chain,
        noise_variance=float(chain.noise_variance) * data.scale**2,
        rows_per_arm=sum(_rows_per_arm(data, *state) for state in kept) / len(kept),
        n_units=rows.n_units,
    )
