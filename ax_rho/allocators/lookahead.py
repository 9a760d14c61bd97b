"""RHO's objective: the expected value of the decision made after more data, and its gradient.

Che, Wang and Namkoong, equation 6, with the joint law of the future posterior means in place
of each arm's marginal. The draws are held fixed, so plans can be compared exactly.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ax_rho.allocators.roots import batch_effect, learned, own_root_after
from ax_rho.allocators.stake import Stakes
from ax_rho.linalg import RepeatedRows, narrowed, normal_draws
from ax_rho.models.posterior import Posterior

# Pairs of a target context and a draw. With few arms they are cheap, and their number doubles.
LEAST_PAIRS, DOUBLING_ARMS = 4096, (8, 4)
# For each target. Many targets with few draws beat the reverse: a plan overfits its targets.
LEAST_DRAWS = 16
# With very many arms, draws are cut back to keep this many scores, but never below the fewest.
MOST_SCORES, FEWEST_DRAWS = 2_000_000, 8
TARGETS_PER_DRAW = 32
FEW_ARMS = 24
RESTART_TARGETS = 4  # With more, the objective has no hollows worth a second climb.
DOUBT_TARGETS = 64
# The maximum is softened at this share of the spread between the leader and its nearest rival.
# Softer is less noisy and more biased, so it eases off where each target has many draws.
SOFTNESS, SOFTNESS_WITH_MANY_DRAWS = 0.11, 0.05
# ... but never so little that the rival's weight underflows when the leader is far ahead.
WIDEST_GAP = 20.0


@dataclass(frozen=True)
class FinalChoice:
    """What will be decided at the end: the best arms for each of some target contexts."""

    targets: Tensor  # (..., n_targets, n_columns)
    weight: Tensor | None = None  # (..., n_targets), summing to one; None is equal
    offset: Tensor | None = None  # (..., n_targets, n_arms): minus prices; -inf bars an arm
    best_k: int = 1
    stakes: Stakes | None = None  # where other metrics must be learned too

    def means(self, posterior: Posterior) -> Tensor:
        """Each target's expected outcome, net of prices, (..., n_targets, n_arms)."""
        means = posterior.predict(self.targets)
        return means if self.offset is None else means + self.offset

    def in_units(self, unit: Tensor) -> Self:
        """The same choice, with its prices in a `unit` (...,) of the outcome."""
        if self.offset is None:
            return self
        return replace(self, offset=self.offset / unit[..., None, None])

    def among(self, arms: Tensor) -> Self:
        """The choice among the arms of a mask (n_arms,)."""
        offset = None if self.offset is None else self.offset[..., arms]
        return replace(self, offset=offset, stakes=self.stakes and self.stakes.among(arms))

    def _average(self, by_target: Tensor, some: slice = slice(None)) -> Tensor:
        """(..., n_targets, any) -> (..., any)."""
        if self.weight is None:
            return by_target.mean(-2)
        weight = self.weight[..., some, None]
        return (weight * by_target).sum(-2) / weight.sum(-2)

    def leader(self, posterior: Posterior, besides: int) -> Tensor:
        """The arm (...,) with the greatest lift over `besides`, among those who may get it."""
        means = self.means(posterior)
        allowed = means.isfinite()
        lift = (means - posterior.predict(self.targets)[..., [besides]]).where(allowed, 0.0)
        lift = (self._average(lift) / self._average(allowed.to(lift))).nan_to_num(-math.inf)
        lift[..., besides] = -math.inf
        return lift.argmax(-1)

    def doubt(self, posterior: Posterior) -> tuple[Tensor, Tensor]:
        """The standard error of the closest margin, and the most that any data could gain.

        Each is a mean over the targets, (...,). An arm whose margin from the last one chosen is
        z standard errors s could gain at most `s (pdf(z) - z (1 - cdf(z)))`.
        """
        some = slice(None, None, math.ceil(self.targets.shape[-2] / DOUBT_TARGETS))
        means, rows = self.means(posterior)[..., some, :], self.targets[..., some, :]
        top, chosen = (part[..., -1:] for part in means.topk(self.best_k))
        own, shared = (
            (rows.unsqueeze(-3) @ root).transpose(-3, -2)
            for root in (posterior.own, posterior.shared)
        )
        own = own.square_().sum(-1)
        shared = shared - shared.take_along_dim(chosen[..., None], -2)
        sd = (own + own.gather(-1, chosen) + shared.square_().sum(-1)).sqrt_()
        z = ((means - top).abs() / sd).nan_to_num(math.inf).scatter(-1, chosen, math.inf)
        closest, z = sd.gather(-1, z.argmin(-1, keepdim=True)), z.clamp_max(30)
        gain = sd * ((-z * z / 2).exp() / math.sqrt(2 * math.pi) - z * torch.special.ndtr(-z))
        return self._average(closest, some)[..., 0], self._average(gain, some).sum(-1)


@dataclass(frozen=True)
class Outlook:
    """The objective at one allocation, and what its gradient needs."""

    soft_gain: Tensor  # (...,): what the solver compares
    chosen: Tensor  # (..., n_targets, n_draws): score of the decision, in units of the softness
    # The soft maximum's Hessian has -chance[a] * chance[b] off its diagonal, and rows sum to 0.
    # For one best arm, this is each arm's softmax weight.
    chance: Tensor  # (..., n_targets, n_arms, n_draws)
    own: Tensor  # (..., n_arms, n_columns, n_columns): covariance at the end
    shared: Tensor  # (..., n_arms, n_columns, n_factors): loadings at the end


class Lookahead:
    """Scores the information (..., n_arms, n_columns, n_columns) that a plan would bring."""

    def __init__(
        self,
        posterior: Posterior,
        decision: FinalChoice,
        generator: torch.Generator,
        pending: Tensor | None = None,
    ) -> None:
        """`pending` is information that is already on its way, whatever the plan."""
        self.best_k = decision.best_k
        self.own, self.shared = posterior.own, posterior.shared

        # Each group of targets has its own draws, which buys more independence for the work.
        n_targets = decision.targets.shape[-2]
        self.n_groups = math.ceil(n_targets / TARGETS_PER_DRAW)
        padded = self.n_groups * math.ceil(n_targets / self.n_groups)
        rows = torch.arange(padded, device=self.own.device) % n_targets
        weight = decision.weight
        if weight is None:
            weight = self.own.new_full((n_targets,), 1 / n_targets)
        self.weight = torch.nn.functional.pad(weight, (0, padded - n_targets))
        self.targets = decision.targets[..., rows, :]
        means = decision.means(posterior)[..., rows, :]
        best = means.topk(self.best_k).values
        self.value_now = (self.weight * best.mean(-1)).sum(-1)
        self.gaps = means - best[..., -1:]

        n_arms = self.own.shape[-3]
        self.repeated_targets = RepeatedRows(self.targets, n_arms)
        affordable = max(FEWEST_DRAWS, MOST_SCORES // (padded * n_arms))
        pairs = LEAST_PAIRS << sum(n_arms <= most for most in DOUBLING_ARMS)
        self.half = min(max(LEAST_DRAWS, pairs // padded), affordable) // 2
        self.on_sample, self.restarts = self.n_groups > 1, padded <= RESTART_TARGETS
        self.share_of_spread = SOFTNESS if self.on_sample else SOFTNESS_WITH_MANY_DRAWS
        self.softness: Tensor | None = None

        self.pending_shifts: Tensor | None = None
        if pending is not None:
            self._draw(generator)
            self.pending_shifts, _, self.shared = self._shifts(pending)
            self.own = own_root_after(self.own, pending)
        if posterior.batch_variance.any():
            self.shared = torch.cat([self.shared, batch_effect(posterior)], -1)
        self._draw(generator)

    def narrowed(self, rows: Tensor) -> Self:
        """Some of the problems along the leading axis, once an allocation has been scored."""
        axes = dict(value_now=0, weight=1, softness=1, targets=2, scaled_targets=2)
        axes |= dict(own=3, shared=3, scaled_gaps=3, pending_shifts=3)
        part = narrowed(self, rows, axes)
        part.repeated_targets = self.repeated_targets.narrowed(rows)
        return part

    def _draw(self, generator: torch.Generator) -> None:
        # Draws are float32, whose rounding is far below their sampling error; matrices are not.
        self.own_draws, self.shared_draws = (
            draws.to(self.own.device, torch.float32) for draws in self._normals(generator)
        )

    def _normals(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Standard normals (n_arms, n_columns, n_draws) and (n_factors, n_draws)."""
        n_arms, n_columns, n_factors = self.shared.shape[-3:]
        if self.n_groups == 1:
            normal = normal_draws(self.half, n_factors + n_arms * n_columns, generator)
            if self.pending_shifts is not None:  # Two shifts of one net are not independent.
                normal = normal[:, torch.randperm(self.half, generator=generator)]
            return normal[n_factors:].unflatten(0, (n_arms, n_columns)), normal[:n_factors]
        # Short stretches of a Sobol net are worse than random draws with exact second moments.
        own = torch.randn(n_arms, self.n_groups, n_columns, self.half, generator=generator)
        if 2 * n_columns <= self.half:
            factor = torch.linalg.cholesky(own @ own.mT / self.half)
            own = torch.linalg.solve_triangular(factor, own, upper=False)
        shared = torch.randn(n_factors, self.n_groups * self.half, generator=generator)
        return own.transpose(1, 2).flatten(2), shared

    def _shifts(self, information: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Draws of the change in the posterior mean, and the uncertainty that remains.

        In the terms of `Learned`, with standard normal w for each arm and z for the factors,

            change in the mean = C R w + (L - M F') z + M F' (sum over arms of L'R w)

        Returns:
            The changes (..., n_arms, n_columns, n_draws), the own covariance after, and M.
        """
        after = learned(self.own, self.shared, information)
        shifts = after.own_moves.float() @ self.own_draws
        if self.shared.shape[-1]:
            revealed = self.shared - after.shared @ after.factor_root.mT.unsqueeze(-3)
            loadings = torch.cat([revealed, after.shared], -1)
            # A change common to all arms averages out; dropping it keeps float32 accurate.
            loadings -= loadings.mean(-3, keepdim=True)
            seen = (after.whitened @ after.factor_root).mT.float()
            factor_error = seen @ self.own_draws.flatten(0, 1)
            factors = torch.cat([self.shared_draws.expand_as(factor_error), factor_error], -2)
            shifts += (loadings.flatten(-3, -2).float() @ factors).view_as(shifts)
        return shifts, after.own, after.shared

    def _moves(self, targets: Tensor, shifts: Tensor) -> Tensor:
        """Each target's share of the draws, (..., n_targets, n_arms, n_draws / 2)."""
        by_group = shifts.unflatten(-1, (self.n_groups, self.half)).transpose(-4, -2).flatten(-2)
        moves = targets.unflatten(-2, (self.n_groups, -1)) @ by_group
        return moves.flatten(-3, -2).unflatten(-1, (-1, self.half))

    def _calibrate(self, shifts: Tensor) -> None:
        """Fix each target's softness from the first allocation that is scored.

        It is a share of the standard deviation of the change in the gap between the leader and
        its likeliest rival: the arm for which twice that deviation most exceeds the gap.
        """
        moves = self._moves(self.targets.float(), shifts).to(self.own.dtype)
        leader = self.gaps.abs().argmin(-1, keepdim=True)
        leading = moves.gather(-2, leader[..., None].expand(*leader.shape, self.half))
        spread = moves.sub_(leading).square_().mean(-1).sqrt()
        rival = (2 * spread - self.gaps.abs()).scatter(-1, leader, -math.inf).argmax(-1, True)
        gap = self.gaps.gather(-1, rival).abs().nan_to_num(posinf=0.0)
        softness = (self.share_of_spread * spread.gather(-1, rival)).maximum(gap / WIDEST_GAP)
        # Targets where nothing is at stake get a softness that cannot divide by zero.
        softness = softness.maximum(1e-6 * softness.amax(-2, keepdim=True)).clamp_min(1e-30)
        self.softness = softness.squeeze(-1)
        self.scaled_targets = (self.targets / softness).float()
        self.scaled_gaps = (self.gaps / softness).clamp(-1e4, 1e4)[..., None].float()

    def __call__(self, information: Tensor) -> Outlook:
        """The mean over targets x and draws of `t log sum_a exp((gap_a + x'shift_a) / t)`.

        t is the target's softness. For the best k arms, each arm adds a softplus about the
        midpoint between the k-th score and the next.
        """
        shifts, own, shared = self._shifts(information)
        if self.pending_shifts is not None:
            shifts += self.pending_shifts
        if self.softness is None:
            self._calibrate(shifts)
        moves = self._moves(self.scaled_targets, shifts)
        scores = moves.new_empty(*moves.shape[:-1], 2 * self.half)
        torch.add(self.scaled_gaps, moves, out=scores[..., : self.half])
        torch.sub(self.scaled_gaps, moves, out=scores[..., self.half :])
        if self.best_k == 1:
            chosen = scores.amax(-2)
            # Far-behind arms are clamped: products of their weights would be slow denormals.
            chance = scores.sub_(chosen.unsqueeze(-2)).clamp_min_(-36).exp_()
            rest = chance.frac().sum(-2)  # All but the winner's 1, which would swamp them.
            chance /= (1 + rest).unsqueeze(-2)
            softening = rest.log1p_()
        else:
            top = scores.topk(self.best_k + 1, dim=-2).values
            chosen = top[..., :-1, :].mean(-2) - self.scaled_gaps.clamp_min(0).sum(-2) / self.best_k
            odds = scores.sub_(top[..., -2:, :].mean(-2, True)).abs_().clamp_max_(36).neg_().exp_()
            softening = odds.log1p().sum(-2) / self.best_k
            curvature = odds / (1 + odds).square_()
            chance = curvature / (curvature.sum(-2, keepdim=True) * self.best_k).sqrt()
        return Outlook(
            self._average(chosen) + self._average(softening), chosen, chance, own, shared
        )

    def _average(self, by_pair: Tensor) -> Tensor:
        assert self.softness is not None
        # Opposite draws are added first: a clear leader's cancel exactly, and leave the tail.
        paired = by_pair[..., : self.half] + by_pair[..., self.half :]
        return (paired.mean(-1) * (self.softness * self.weight)).sum(-1) / 2

    def value(self, outlook: Outlook) -> Tensor:
        """Expected mean outcome of the final decision, without the softening, (...,)."""
        return self.value_now + self._average(outlook.chosen)

    def gradient(self, outlook: Outlook) -> Tensor:
        """M (..., n_arms, p, p): a unit x on arm a adds `x' M_a x / noise_a` to the value.

        By Price's theorem the value's slope in the covariance of the future means is G, half
        the expected Hessian of the soft maximum. Information H changes that covariance by
        `S dH S`, where S is the covariance at the end, so M_a is block (a, a) of `S G S`.
        S is `blockdiag(C) + L L'`, which gives

            M_a = C_a G_aa C_a + B_a L_a' + L_a B_a',    B_a = C_a (G L)_a + L_a (L' G L) / 2.
        """
        assert self.softness is not None
        shared, chance = outlook.shared, outlook.chance
        n_arms, _, n_factors = shared.shape[-3:]
        scale = (self.weight / self.softness / (4 * self.half))[..., None]
        centred = (shared - shared.mean(-3, keepdim=True)).movedim(-3, -2).contiguous()
        loads = (self.targets @ centred.flatten(-2)).unflatten(-1, (n_arms, n_factors))  # x'L
        # Each target's Hessian times its loads is `diagonal * loads - from_rivals`.
        # It is formed only while it is not much larger than the draws that it is made of.
        if n_arms <= min(FEW_ARMS + 2 * n_factors, 1.5 * chance.shape[-1]):
            ties = chance @ chance.mT
            ties.diagonal(dim1=-2, dim2=-1).zero_()
            diagonal = ties.sum(-1).to(loads.dtype)
            from_rivals = ties.to(loads.dtype) @ loads
        else:  # Linear in arms, but the winner's own term must cancel, which takes float64.
            chance = chance.to(loads.dtype)
            squares = chance.square().sum(-1, keepdim=True)
            diagonal = (chance @ chance.sum(-2)[..., None] - squares).squeeze(-1)
            from_rivals = chance @ (chance.mT @ loads) - squares * loads
        matrices = outlook.own @ self.repeated_targets.weighted_gram(diagonal * scale) @ outlook.own
        if n_factors:
            curved = from_rivals.neg_().addcmul_(diagonal[..., None], loads).mul_(scale[..., None])
            by_arm = (self.targets.mT @ curved.flatten(-2)).unflatten(-1, (n_arms, n_factors))
            common = centred.flatten(-3, -2).mT @ by_arm.flatten(-3, -2)  # L' G L; by_arm is G L
            cross = outlook.own @ by_arm.movedim(-2, -3) + shared @ common.unsqueeze(-3) / 2
            cross = cross @ shared.mT
            matrices = matrices + cross + cross.mT
        return matrices
