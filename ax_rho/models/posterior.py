"""A Gaussian belief over each arm's coefficients, and its exact update."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.linalg import by_row_blocks, inverse_root, pad_to, quadratic_form
from ax_rho.models.statistics import Statistics, rows_by_arm

# Where columns are collinear and the noise is next to nothing, the sums' rounding would outweigh
# the prior. This share of each precision is more than that rounding.
ROUNDING_RIDGE = 1e-13


def variance_by_arm(design: Tensor, arm: Tensor, roots: Tensor) -> Tensor:
    """x' R R' x for each unit's own arm, from `roots` (n_arms, n_columns, any)."""
    variance = torch.empty_like(design[:, 0])
    for root, rows in zip(roots, rows_by_arm(arm, len(roots)), strict=True):
        if len(rows):
            variance[rows] = quadratic_form(design[rows], (root @ root.T)[None])[:, 0]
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
    """A prior: arm a's coefficients are `level e_0 + own[a] * u_a + shared[a] @ z`."""

    level: Tensor  # (...,)
    own: Tensor  # (..., n_arms or 1, n_columns): standard deviations
    shared: Tensor  # (..., n_arms, n_columns, n_factors)
    noise_variance: Tensor  # (..., n_arms)
    batch_variance: Tensor  # (...,)


@dataclass(frozen=True)
class Update:
    """A posterior, with the prior's standard normal variables as the data left them."""

    posterior: Posterior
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


def _eliminated(prior: Scales, data: Statistics) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Integrate out each arm's own variables u_a, and solve for the factors z.

    The joint precision is block-arrow, `[[A_a, C_a], [C_a', D]]`. With `R_a R_a' = A_a^-1`, the
    factors have precision `D - sum_a (R_a' C_a)' (R_a' C_a)`. Batch effects count as factors.

    Returns:
        R_a; R_a' C_a; R_a' times the arm's score; the factors' mean beside their root.
    """
    n_factors = prior.shared.shape[-1]
    precision = prior.noise_variance.reciprocal()[..., None, None]
    batch_sd, own_sd = prior.batch_variance.sqrt()[..., None], prior.own[..., None]
    start = (prior.level - data.centre)[..., None, None, None]

    score = (data.moment[..., None] - data.gram[..., :1] * start) * precision
    batch_cross = data.batch_design * (precision * batch_sd[..., None, None])
    cross = torch.cat([(data.gram @ prior.shared).mul_(precision), batch_cross], -1)
    batch_score = data.batch_outcome * (precision[..., 0] * batch_sd[..., None])
    batch_score = (batch_score - batch_cross[..., 0, :] * start[..., 0]).sum(-2)

    stacked = prior.shared.flatten(-3, -2)
    top = stacked.mT @ cross.flatten(-3, -2)
    batch_block = torch.diag_embed(batch_cross[..., 0, :].sum(-2) * batch_sd)
    joint = torch.cat([top, torch.cat([top[..., n_factors:].mT, batch_block], -1)], -2)
    factor_score = torch.cat([stacked.mT @ score.flatten(-3, -2), batch_score[..., None]], -2)

    own_root = inverse_root(_with_prior((data.gram * (own_sd * own_sd.mT)).mul_(precision)))
    cross, score = own_root.mT @ cross.mul_(own_sd), own_root.mT @ (score * own_sd)
    stacked = cross.flatten(-3, -2)
    factor_root = inverse_root(_with_prior(joint) - stacked.mT @ stacked)
    factor_score = factor_score - stacked.mT @ score.flatten(-3, -2)
    factor_mean = factor_root @ (factor_root.mT @ factor_score)
    return own_root, cross, score, torch.cat([factor_mean, factor_root], -1)


def _row_squares(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=-1).square()  # It makes no temporary.


def condition(prior: Scales, data: Statistics, reference: Tensor) -> Update:
    """Update `prior` on `data`, each of whose batches has its own unknown effect.

    The result describes the average batch, weighted by `reference` (..., n_batches).
    """
    n_factors, own_sd = prior.shared.shape[-1], prior.own[..., None]
    own_root, own_standard, own_score, factors = _eliminated(prior, data)

    # Column 0 is the posterior mean; the others are loadings on the new standard factors.
    by_arm = factors.unsqueeze(-3)
    own_standard = (own_standard @ by_arm).neg_()
    own_standard[..., :1] += own_score
    own_standard = own_root @ own_standard
    own_mean, own_variance = own_standard[..., 0].clone(), _row_squares(own_root)
    tied_variance = _row_squares(own_standard[..., 1:])
    coefficients = own_standard.mul_(own_sd).add_(prior.shared @ by_arm[..., :n_factors, :])
    coefficients[..., 0, 0] += (prior.level - data.centre)[..., None]
    effects = by_arm[..., n_factors:, :] * prior.batch_variance.sqrt()[..., None, None, None]

    fitted = (data.gram @ coefficients).add_(data.batch_design @ effects, alpha=2)
    fitted = fitted.mul_(coefficients).sum(-2)
    fitted = fitted + data.batch_design[..., 0, :] @ effects.squeeze(-3).square()
    explained = (coefficients[..., 0] * data.moment).sum(-1)
    explained = explained + (effects[..., 0] * data.batch_outcome).sum(-1)

    share = reference / reference.sum(-1, keepdim=True).clamp_min(1e-300)
    coefficients[..., :1, :] += share[..., None, None, :] @ effects
    coefficients[..., 0, 0] += data.centre[..., None]
    posterior = Posterior(
        mean=coefficients[..., 0],
        own=own_root.mul_(own_sd),
        shared=coefficients[..., 1:],
        noise_variance=prior.noise_variance,
        batch_variance=prior.batch_variance,
    )
    return Update(
        posterior=posterior,
        own_mean=own_mean,
        own_variance=own_variance + tied_variance,
        factor_mean=factors[..., 0],
        factor_variance=_row_squares(factors[..., 1:]),
        residual_square=(data.square - 2 * explained + fitted[..., 0]).clamp_min(0),
        fitted_freedom=(1 - own_variance).sum(-1) + fitted[..., 1:].sum(-1) / prior.noise_variance,
    )
