"""A Gaussian belief over each arm's coefficients, and its exact update."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ax_rho.linalg import by_row_blocks, inverse_root, pad_to, quadratic_form
from ax_rho.models.loadings import Loadings
from ax_rho.models.statistics import Statistics, rows_by_arm

# Where columns are collinear and the noise is next to nothing, the sums' rounding would outweigh
# the prior. This share of each precision is more than that rounding.
ROUNDING_RIDGE = 1e-13


def variance_by_arm(design: Tensor, arm: Tensor, roots: Tensor) -> Tensor:
    """x' R R' x for each unit's own arm, from `roots` (n_arms, n_columns, any)."""
    variance = torch.empty_like(design[:, 0])
    for root, rows in zip(roots, rows_by_arm(arm, len(roots)), strict=True):
        if len(rows):
            own = design.index_select(0, rows)
            variance[rows] = quadratic_form(own, (root @ root.T)[None])[:, 0]
    return variance.clamp_min_(0)


@dataclass(frozen=True)
class Posterior:
    """Arm a's coefficients are `mean[a] + own[a] @ u_a + shared[a] @ z`, u_a and z standard normal.

    Only z ties arms together, so every operation is linear in the number of arms.
    """

    mean: Tensor  # (..., n_arms, n_columns)
    own: Tensor  # (..., n_arms, n_columns, n_columns or 0), upper triangular
    shared: Tensor  # (..., n_arms, n_columns, n_factors)
    noise_variance: Tensor  # (..., n_arms)
    batch_variance: Tensor  # (...,): of the effect of a batch not yet seen

    def arm_covariance(self) -> Tensor:
        """Marginal covariance of each arm's coefficients, (..., n_arms, n_columns, n_columns)."""
        return self.own @ self.own.mT + self.shared @ self.shared.mT

    def predict(self, design: Tensor) -> Tensor:
        return design @ self.mean.mT

    def variance(self, design: Tensor) -> Tensor:
        if self.own.shape[-1]:
            return quadratic_form(design, self.arm_covariance()).clamp_min(0)
        # With shared factors alone, there may be no room for a covariance matrix for each arm.
        loadings = self.shared.movedim(-3, -2).flatten(-2)

        def compute(rows: Tensor) -> Tensor:
            return (rows @ loadings).square_().unflatten(-1, (self.mean.shape[-2], -1)).sum(-1)

        return by_row_blocks(compute, loadings.shape[-1], design)

    def variance_of(self, design: Tensor, arm: Tensor) -> Tensor:
        return variance_by_arm(design, arm, torch.cat([self.own, self.shared], -1))

    def covariance(self, context: Tensor) -> Tensor:
        at = self.at(context)
        shared = at.shared.squeeze(-2)
        return shared @ shared.mT + torch.diag_embed(at.own[..., 0, 0] ** 2)

    def at(self, context: Tensor) -> "Posterior":
        """The featureless posterior of the arms' means at one context (..., n_columns)."""
        row = context[..., None, None, :]
        return replace(
            self,
            mean=self.mean @ context[..., None],
            own=(row @ self.own).norm(dim=-1, keepdim=True),
            shared=row @ self.shared,
        )

    def among(self, arms: Tensor) -> "Posterior":
        """Of the arms of a mask (n_arms,), where there are no leading dimensions."""
        by_arm = self.mean, self.own, self.shared, self.noise_variance
        mean, own, shared, noise = (part[arms] for part in by_arm)
        return Posterior(mean, own, shared, noise, self.batch_variance)

    def shifted(self, shift: Tensor) -> "Posterior":
        """The same with `shift` (..., n_arms or 1) added to each arm's level."""
        return replace(self, mean=self.mean + pad_to(shift[..., None], self.mean.shape[-1]))

    def widened(
        self, variance: Tensor | float, common: Tensor | float | None = None
    ) -> "Posterior":
        """With `variance` (..., n_arms) added to each arm's level, and `common` to all together."""
        own, shared = self.own.clone(), self.shared
        if own.shape[-1]:  # It is upper triangular, so its first variable moves the level alone.
            own[..., 0, 0] = (own[..., 0, 0].square() + variance).sqrt()
        else:  # The factors are a sampler's draws, and each gets a fixed pattern of noise.
            shared, level = shared.clone(), shared[..., 0, :]
            noise = torch.randn(level.shape, generator=torch.Generator().manual_seed(0)).to(level)
            noise -= level * ((noise * level).sum(-1) / _row_squares(level))[..., None]
            shared[..., 0, :] += noise * (variance / _row_squares(noise)).sqrt()[..., None]
        if common is not None:
            factor = torch.zeros_like(self.mean)
            factor[..., 0] = torch.as_tensor(common).to(factor).sqrt()[..., None]
            shared = torch.cat([shared, factor[..., None]], -1)
        return replace(self, own=own, shared=shared)

    def deviations(self, own_draws: Tensor, shared_draws: Tensor) -> Tensor:
        """Coefficients less their mean, for draws (n_arms, n_columns, S) and (n_factors, S)."""
        return self.own @ own_draws + self.shared @ shared_draws


@dataclass(frozen=True)
class Scales:
    """A prior: arm a's coefficients are `level e_0 + own[a] * u_a + L_a (factor_sd * z)`."""

    level: Tensor  # (...,)
    own: Tensor  # (..., n_arms or 1, n_columns): standard deviations
    shared: Loadings  # L
    factor_sd: Tensor  # (..., n_factors)
    noise_variance: Tensor  # (..., n_arms)
    batch_variance: Tensor  # (...,)


class Learning(NamedTuple):
    """The prior's standard normal variables as the data left them, and what the fit leaves."""

    own_mean: Tensor  # (..., n_arms, n_columns)
    own_variance: Tensor  # the same shape
    factor_mean: Tensor  # (..., n_factors + n_batches)
    factor_variance: Tensor  # the same shape
    residual_square: Tensor  # (..., n_arms)
    fitted_freedom: Tensor  # (..., n_arms): degrees of freedom that the fit took from each arm


def _with_prior(precision: Tensor) -> Tensor:
    """The data's `precision` of standard normal variables, changed in place to the posterior's."""
    precision.diagonal(0, -2, -1).mul_(1 + ROUNDING_RIDGE).add_(1)
    return precision


def _row_squares(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=-1).square()  # It makes no temporary.


class Update:
    """A prior updated on data, each of whose batches has its own unknown effect.

    Each arm's own variables u_a are integrated out first. With H_a its precision-weighted sums of
    the columns, the batches and the outcome, D_a its own scales and `R_a R_a'` the covariance of
    u_a given all else, that leaves `H_a - W_a' W_a` for `W_a = R_a' D_a H_a`. These are pooled into
    the precision of the factors z, among which batch effects count.
    """

    def __init__(self, prior: Scales, data: Statistics) -> None:
        self.prior, self.data = prior, data
        precision, own_sd = prior.noise_variance.reciprocal()[..., None, None], prior.own[..., None]
        self.start = (prior.level - data.centre)[..., None]
        n_columns, n_batches = data.batch_design.shape[-2:]
        score = data.moment - data.gram[..., 0] * self.start[..., None]
        sums = torch.cat([data.gram, data.batch_design, score[..., None]], -1).mul_(precision)
        self.own_root = inverse_root(_with_prior(sums[..., :n_columns] * (own_sd * own_sd.mT)))
        self.seen = self.own_root.mT @ (sums * own_sd)  # W
        self.batch_units = sums[..., 0, n_columns:-1].clone()
        sums.diagonal(0, -2, -1).mul_(1 + ROUNDING_RIDGE)
        self.left = sums.sub_(self.seen[..., :n_columns].mT @ self.seen)

        units = self.batch_units.sum(-2)
        outcome = (data.batch_outcome * precision[..., 0]).sum(-2) - units * self.start
        batches = torch.cat(
            [torch.diag_embed(units * (1 + ROUNDING_RIDGE)), outcome[..., None]], -1
        )
        stacked = self.seen[..., n_columns:].flatten(-3, -2)
        batches -= stacked[..., :-1].mT @ stacked
        side = prior.shared.gathered(self.left[..., n_columns:])
        top = torch.cat([prior.shared.pooled(self.left[..., :n_columns]), side], -1)
        joint = torch.cat([top, torch.cat([side[..., :-1].mT, batches], -1)], -2)

        batch_sd = prior.batch_variance.sqrt()[..., None].expand(*units.shape[:-1], n_batches)
        self.sd = sd = torch.cat([prior.factor_sd, batch_sd], -1)[..., None]
        self.factor_root = inverse_root(_with_prior(joint[..., :-1] * (sd * sd.mT)))
        self.factor_mean = self.factor_root @ (self.factor_root.mT @ (joint[..., -1:] * sd))

    def _reached(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """Each arm's shared coefficients and the batch effects, from factors in their own units."""
        n_factors = self.prior.shared.n_factors
        shared = self.prior.shared.times(factors[..., :n_factors, :])
        return shared, factors[..., None, n_factors:, :]

    @cached_property
    def _means(self) -> tuple[Tensor, Tensor, Tensor]:
        """Of u_a, of the coefficients less the data's centre, and of the batch effects."""
        shared, effects = self._reached(self.sd * self.factor_mean)
        of_columns, of_batches, score = self.seen.tensor_split([shared.shape[-2], -1], -1)
        own = self.own_root @ (score - of_columns @ shared - of_batches @ effects)
        coefficients = torch.addcmul(shared, own, self.prior.own[..., None])
        coefficients[..., 0, 0] += self.start
        return own, coefficients, effects

    def learning(self) -> Learning:
        """What it takes to improve the prior's scales. No arm's loadings are formed."""
        data, n_factors = self.data, self.prior.shared.n_factors
        own_mean, coefficients, effects = self._means
        fitted = (data.gram @ coefficients).add_(data.batch_design @ effects, alpha=2)
        of_batches = data.batch_design[..., 0, :] * effects[..., 0] - 2 * data.batch_outcome
        square = data.square + ((fitted[..., 0] - 2 * data.moment) * coefficients[..., 0]).sum(-1)
        square = square + (of_batches * effects[..., 0]).sum(-1)

        root, n_columns = self.sd * self.factor_root, own_mean.shape[-2]
        covariance = root @ root.mT
        with_batches, among_batches = self._reached(covariance[..., n_factors:])
        shared = self.prior.shared.spread(covariance[..., :n_factors, :n_factors])
        # With the block below the diagonal folded into the one above, as only sums are needed.
        shared = torch.cat([shared, 2 * with_batches], -1)

        def of_batches_alone(rows: Tensor) -> Tensor:
            return (rows[..., n_columns:] @ among_batches).mul_(rows[..., n_columns:]).sum(-1)

        pull = self.own_root @ self.seen[..., :-1]  # of the shared terms on u_a
        tied = (pull[..., :n_columns] @ shared).mul_(pull).sum(-1) + of_batches_alone(pull)
        own_variance = _row_squares(self.own_root)
        freedom = (1 - own_variance - tied - of_batches_alone(self.seen[..., :-1])).sum(-1)
        freedom += shared.mul_(self.left[..., :-1]).sum((-2, -1))
        freedom += (self.batch_units * among_batches.diagonal(0, -2, -1)).sum(-1)
        return Learning(
            own_mean=own_mean[..., 0],
            own_variance=own_variance + tied,
            factor_mean=self.factor_mean[..., 0],
            factor_variance=_row_squares(self.factor_root),
            residual_square=square.clamp_min(0),
            fitted_freedom=freedom,
        )

    def posterior(self, reference: Tensor) -> Posterior:
        """In the average batch, weighted by `reference` (..., n_batches)."""
        share = (reference / reference.sum(-1, keepdim=True).clamp_min(1e-300))[..., None, None, :]
        _, mean, effects = self._means
        level = (share @ effects)[..., 0, 0] + self.data.centre[..., None]
        own, n_columns = self.own_root * self.prior.own[..., None], mean.shape[-2]
        moves = (own @ self.seen[..., :-1]).neg_()  # of the coefficients, with the shared terms
        moves.diagonal(0, -2, -1).add_(1)
        moves[..., :1, n_columns:] += share
        shared, effects = self._reached(self.sd * self.factor_root)
        shared = moves[..., :n_columns] @ shared
        shared += (moves[..., n_columns:].flatten(-3, -2) @ effects.squeeze(-3)).view_as(shared)
        noise, batch = self.prior.noise_variance, self.prior.batch_variance
        return Posterior(mean[..., 0], own, shared, noise, batch).shifted(level)
