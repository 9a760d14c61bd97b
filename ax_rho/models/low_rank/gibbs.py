"""One sweep of the sampler for the low-rank model.

    outcome = batch effect + shared' x + arm effect + u_a' V' x + e_a' x + noise

Where arms have traits t_a, the arm effect and each factor of u_a have the prior mean `t_a' g`.
The remainder e_a is integrated out (see `rotated`). A sweep draws everything but V jointly
given V, then V given the rest. Group variances follow MacKay's evidence updates and V is
kept orthonormal, so the chain approximates the posterior rather than matching it exactly.
Outcomes are standardised throughout.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ax_rho.linalg import identity_like, inverse_root
from ax_rho.models.low_rank.arm_rows import normal
from ax_rho.models.low_rank.rotated import RotatedRows
from ax_rho.models.posterior import ROUNDING_RIDGE

# Each group's variance has one pseudo-observation of this size, so that none collapses to zero.
ARM_EFFECT_GUESS = 0.03
FACTOR_GUESS, REMAINDER_GUESS = 0.003, 0.3
SHARED_GUESS = 0.1  # for all columns together
BATCH_GUESS = 0.03
LEVEL_PRECISION = 1e-2
# The remainder's variance is drawn from a grid with this step in its logarithm, from a size
# that moves a typical rotated row's variance by the first figure to one that dwarfs the noise.
LEAST_REMAINDER, GRID_STEP, GRID_POINTS = 0.03, 0.5, 30
NEGLIGIBLE = 0.05
TYPICAL_REMAINDER = 0.05  # a coefficient's spread, over the noise's
CONJUGATE_STEPS = 8


@dataclass(frozen=True)
class Chain:
    """The sampler's state, which is also its warm start."""

    basis: Tensor  # (n_columns, rank): V
    arm_variance: Tensor  # (1 + rank,): of the arm effect and of each factor
    shared_variance: Tensor  # (): of all shared slopes together
    batch_variance: Tensor  # ()
    noise_variance: Tensor  # ()
    remainder_ratio: Tensor  # (): variance of one entry of e_a, over the noise's
    # (): variance of a factor's coefficients g on the traits, over that of an arm's own part
    trait_ratio: Tensor = field(default_factory=lambda: torch.ones((), dtype=torch.float64))

    @property
    def remainder_variance(self) -> Tensor:
        """The remainder's part in the variance of one outcome."""
        return self.remainder_ratio * self.noise_variance * len(self.basis)

    @property
    def factor_guess(self) -> Tensor:
        """A factor not yet found would be hiding in the remainder, or else in the noise."""
        return FACTOR_GUESS * self.noise_variance + REMAINDER_GUESS * self.remainder_variance

    @property
    def directions(self) -> Tensor:
        """The constant column, then V: (n_columns, 1 + rank)."""
        return torch.cat([torch.eye(len(self.basis), 1).to(self.basis), self.basis], 1)


class Conditional:
    """The exact Gaussian law, given V, of the arms' terms and the common ones.

    Common terms are the shared slopes and the batch effects. Arms are eliminated first, which
    leaves a Schur complement over the common terms. With Z an arm's rows on `directions`, X the
    common columns and W the rows' precisions:

        arm's precision    A = Z'WZ + diag(1 / arm_variance)
        common precision   S = X'WX - sum over arms of X'WZ A^-1 Z'WX + prior
        arm's terms        N(A^-1 Z'W (y - X common), A^-1)

    The traits' coefficients are further common terms, which meet an arm through its prior alone.
    """

    def __init__(self, data: RotatedRows, chain: Chain) -> None:
        ratio, n_columns = float(chain.remainder_ratio), data.n_columns
        self.projected = data.design @ chain.directions
        self.precision = data.weights(ratio) / chain.noise_variance
        weighted = self.projected * self.precision[:, None]
        own = data.groups.total(weighted, self.projected)
        own.diagonal(0, -2, -1).mul_(1 + ROUNDING_RIDGE)
        self.own_root = inverse_root(own + torch.diag(1 / chain.arm_variance))
        cross = self.own_root.mT @ data.groups.total(weighted, data.table)
        whole = data.gram(ratio) / chain.noise_variance
        whole.diagonal().mul_(1 + ROUNDING_RIDGE)
        self.n_linked = len(chain.arm_variance) * data.traits.shape[1]
        if self.n_linked:
            stiffness, traits = torch.diag(1 / chain.arm_variance), data.traits
            link = torch.kron(stiffness[None], traits[:, None].contiguous())
            cross = torch.cat([-self.own_root.mT @ link, cross], -1)
            among = traits.T @ traits + identity_like(traits.T @ traits) / chain.trait_ratio
            whole = torch.block_diag(torch.kron(stiffness, among), whole)
        stacked = cross.flatten(0, 1)
        whole -= stacked.T @ stacked

        n_batches, schur = len(data.batch_share), whole[self.n_linked :, self.n_linked :]
        diagonal = schur.diagonal()
        diagonal[:n_columns] += n_columns / chain.shared_variance
        diagonal[n_columns:-1] += 1 / chain.batch_variance
        # The batches' mean is the overall level, which has a vague prior of its own.
        level = LEVEL_PRECISION / n_batches - 1 / chain.batch_variance
        schur[n_columns:-1, n_columns:-1] += level / n_batches
        self.root = inverse_root(whole[:-1, :-1])
        self.mean = self.root @ (self.root.T @ whole[:-1, -1])
        self.common_mean, self.common_root = self.mean[self.n_linked :], self.root[self.n_linked :]
        self.coupling = self.own_root @ cross[..., :-1]
        self.arm_mean = (self.own_root @ cross[..., -1:])[..., 0] - self.coupling @ self.mean

    def deviations(self, n_draws: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Draws less their means: arms (n_arms, 1 + rank, n_draws), common (n_common, n_draws)."""
        like = self.mean
        common = self.root @ normal(generator, like, len(like), n_draws)
        own = self.own_root @ normal(generator, like, *self.arm_mean.shape, n_draws)
        return own - self.coupling @ common, common[self.n_linked :]


def _evidence_update(square: Tensor, learned: Tensor, guess: float | Tensor) -> Tensor:
    """MacKay's update: squared posterior means over the number of well-determined terms."""
    return (square + guess) / (learned.clamp_min(0) + 1)


def _group_variances(data: RotatedRows, chain: Chain, law: Conditional) -> Chain:
    n_columns = data.n_columns
    shape = len(chain.arm_variance), data.traits.shape[1]
    linked_mean = law.mean[: law.n_linked].view(shape)
    linked_root = law.root[: law.n_linked].unflatten(0, shape)
    # An arm's own part is what its traits leave.
    own_mean = law.arm_mean - data.traits @ linked_mean.T
    tied = law.coupling @ law.root + torch.einsum("at,ftr->afr", data.traits, linked_root)
    arm_learned = 1 - (law.own_root.square().sum(-1) + tied.square().sum(-1)) / chain.arm_variance
    linked_variance = chain.trait_ratio * chain.arm_variance
    linked_learned = shape[1] - linked_root.square().sum((1, 2)) / linked_variance
    linked_square = linked_mean.square().sum(1)
    shared_learned = n_columns * (
        1 - law.common_root[:n_columns].square().sum() / chain.shared_variance
    )
    effects, effect_root = law.common_mean[n_columns:], law.common_root[n_columns:]
    effect_spread = (effect_root - effect_root.mean(0)).square().sum()
    guess = chain.factor_guess.repeat(len(chain.arm_variance))
    guess[0] += ARM_EFFECT_GUESS * chain.noise_variance
    return replace(
        chain,
        arm_variance=_evidence_update(
            own_mean.square().sum(0) + linked_square / chain.trait_ratio,
            arm_learned.sum(0) + linked_learned,
            guess,
        ),
        trait_ratio=_evidence_update(
            (linked_square / chain.arm_variance).sum(), linked_learned.sum(), 1.0
        ),
        shared_variance=_evidence_update(
            n_columns * law.common_mean[:n_columns].square().sum(), shared_learned, SHARED_GUESS
        ),
        batch_variance=_evidence_update(
            (effects - effects.mean()).square().sum(),
            len(effects) - 1 - effect_spread / chain.batch_variance,
            BATCH_GUESS,
        ),
    )


def remainder_grid(data: RotatedRows) -> tuple[Tensor, Tensor]:
    """The values that `Chain.remainder_ratio` may take, and their log prior."""
    steps = torch.arange(GRID_POINTS).to(data.energy)
    ratios = LEAST_REMAINDER / data.energy.mean() * (GRID_STEP * steps).exp()
    # A half-Cauchy prior on the remainder's spread in one coefficient.
    relative = ratios / TYPICAL_REMAINDER**2
    log_prior = relative.log() / 2 - relative.log1p()
    # The first point stands for every smaller size, which the data cannot tell apart.
    ratios[0] *= NEGLIGIBLE
    log_prior[0] += math.log(2 / GRID_STEP)
    return ratios, log_prior


def _draw_noise(
    data: RotatedRows,
    chain: Chain,
    residual: Tensor,
    dropped_square: Tensor,
    known_noise: float | None,
    generator: torch.Generator,
) -> Chain:
    """Draw the remainder's size with the noise integrated out, then set the noise.

    A rotated row's residual has variance `noise * (1 + ratio * energy)`, independently.
    """
    ratios, log_prior = remainder_grid(data)
    inflation = (ratios[:, None] * data.energy).add_(1)
    log_determinant = inflation.log().sum(-1)
    square = inflation.reciprocal_() @ residual.square() + dropped_square
    if known_noise is None:
        # One pseudo-observation keeps the noise above zero when the fit is perfect.
        noise = (square + 0.1) / (data.n_units + 1)
        deviance = (data.n_units + 1) * noise.log()
    else:
        noise = torch.full_like(square, known_noise)
        deviance = square / noise
    log_chance = log_prior - (log_determinant + deviance) / 2
    pick = torch.multinomial(log_chance.softmax(0).cpu(), 1, generator=generator)[0]
    return replace(chain, noise_variance=noise[pick], remainder_ratio=ratios[pick])


class BasisSampler:
    """Draws V given the arms' factors, by conjugate gradients on a perturbed problem.

    The precision is `sum over rows of w (x x') kron (u u') + n_columns * I`. Solving with noise
    added to the residuals and to the prior mean gives an exact draw.

    That matrix has (n_columns * rank)^2 entries and is never formed. Its Kronecker
    approximation, exact when all arms see alike units, is the preconditioner.
    """

    def __init__(self, data: RotatedRows, ratio: float) -> None:
        self.data = data
        gram = data.gram(ratio)[: data.n_columns, : data.n_columns]
        spectrum, self.axes = torch.linalg.eigh(gram)
        self.spectrum = spectrum.clamp_min(0) / gram.trace()

    def draw(
        self, chain: Chain, factors: Tensor, residual: Tensor, generator: torch.Generator
    ) -> Tensor:
        """`factors` (n_rotated, rank) are each row's u_a; `residual` is under the current V."""
        data, basis = self.data, chain.basis
        prior = data.n_columns  # so that a column of V has length about 1
        root = (data.weights(float(chain.remainder_ratio)) / chain.noise_variance).sqrt()
        loads = factors * root[:, None]
        strength, turn = torch.linalg.eigh(loads.T @ (loads * data.energy[:, None]))
        damping = 1 / (self.spectrum[:, None] * strength.clamp_min(0) + prior)

        def pull(values: Tensor) -> Tensor:
            return ((loads * values[:, None]).T @ data.design).T

        def precondition(gradient: Tensor) -> Tensor:
            return self.axes @ (self.axes.T @ gradient @ turn * damping) @ turn.T

        gradient = pull(residual * root + normal(generator, root, len(root)))
        gradient += prior**0.5 * normal(generator, root, *basis.shape) - prior * basis
        step = precondition(gradient)
        size = (gradient * step).sum()
        for _ in range(CONJUGATE_STEPS):
            curved = pull(((data.design @ step) * loads).sum(-1)) + prior * step
            length = size / (step * curved).sum().clamp_min(1e-300)
            basis = basis + length * step
            gradient = gradient - length * curved
            preconditioned = precondition(gradient)
            last, size = size, (gradient * preconditioned).sum()
            if size < 1e-3 * basis.numel():  # The error left is tiny beside the draw's spread.
                break
            step = preconditioned + size / last * step
        return basis


def _orthonormal(chain: Chain, basis: Tensor, factor_mean: Tensor) -> Chain:
    """Re-express V in its principal axes, strongest first, and carry the variances over."""
    axes, triangle = torch.linalg.qr(basis)
    fitted = factor_mean @ triangle.T
    turn = torch.linalg.eigh(fitted.T @ fitted).eigenvectors.flip(1)
    variance = (turn.T @ triangle).square() @ chain.arm_variance[1:]
    arm_variance = torch.cat([chain.arm_variance[:1], variance])
    return replace(chain, basis=axes @ turn, arm_variance=arm_variance)


def sweep(
    data: RotatedRows,
    chain: Chain,
    law: Conditional,
    sampler: BasisSampler,
    known_noise: float | None,
    generator: torch.Generator,
) -> Chain:
    """The state after `chain`, whose conditional law is `law`."""
    arm_noise, common_noise = law.deviations(1, generator)
    terms = (law.arm_mean + arm_noise[..., 0])[data.arm]
    common = law.common_mean + common_noise[:, 0]
    # With -1 for the outcome's column, one product gives the residuals.
    contrast = torch.cat([-common, common.new_ones(1)])
    residual = data.table @ contrast - (law.projected * terms).sum(-1)
    tail = contrast[data.n_columns :]
    dropped_square = (tail @ data.dropped_gram @ tail).clamp_min(0)

    chain = _group_variances(data, chain, law)
    chain = _draw_noise(data, chain, residual, dropped_square, known_noise, generator)
    basis = sampler.draw(chain, terms[:, 1:], residual, generator)
    return _orthonormal(chain, basis, law.arm_mean[:, 1:])
