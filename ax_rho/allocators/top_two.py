"""Linear Top-Two Thompson sampling (Qin and Russo 2023), with computed probabilities."""

import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from ax_rho.allocators.base import NextBatch, Plan, Policy, fixed_policy, in_basis
from ax_rho.core.linalg import by_row_blocks, normal_draws, quadratic_form
from ax_rho.core.posterior import Posterior
from ax_rho.errors import InputError
from ax_rho.models.base import require_small
from ax_rho.tables import codec

GRID_CELLS = 16
GRID_REACH = 4.0  # standard deviations
# Below this chance that the leader loses, the grid misses the tail and pairwise odds take over.
TAIL_MASS = 2e-3
# Above these shares of contrast variance from shared terms, arms are too tied for quadrature.
TIED_SHARE, TIED_SHARE_ONE_CONTEXT = 0.3, 0.03
DRAWS, DRAWS_ONE_CONTEXT = 256, 4096
BARRED = -1e100


def log_chance_best(mean: Tensor, sd: Tensor) -> Tensor:
    """Log probability that each of independent normals (..., n_arms) is the largest.

    The range of the maximum is cut into cells, and each cell's mass is shared among the arms
    in proportion to their hazards there, so the result always sums to one.
    """
    top, leader = mean.max(-1, keepdim=True)
    behind = mean - top
    # The maximum starts with the arm whose lower reach is highest. Cells are finest around that
    # arm, and widen above it, where only wider arms can be.
    anchor = (behind - GRID_REACH * sd).argmax(-1, keepdim=True)
    mean, unit = behind - behind.gather(-1, anchor), 2 * sd.gather(-1, anchor)
    low, high = -GRID_REACH / 2 * unit, (mean + GRID_REACH * sd).amax(-1, keepdim=True)
    steps = torch.linspace(0, 1, GRID_CELLS + 1, dtype=mean.dtype, device=mean.device)
    grid = unit * torch.lerp((low / unit).asinh(), (high / unit).asinh(), steps).sinh()
    slope = (sd * math.sqrt(2)).reciprocal()
    # Clamped where an arm's chance of lying above is already lost in rounding.
    argument = torch.addcmul((mean * slope)[..., None], slope[..., None], -grid[..., None, :])
    log_below = argument.clamp_min_(-6).erfc_().mul_(0.5).log_()
    log_all_below = log_below.sum(-2)
    share = log_all_below.exp().diff() / log_all_below.diff().clamp_min(1e-300)
    # Summation by parts: differencing the short vector is cheaper than differencing every arm.
    edge = torch.nn.functional.pad(share, (1, 1)).diff().neg_()
    chance = log_below.mul_(edge[..., None, :]).sum(-1).clamp_min_(0)
    chance /= chance.sum(-1, keepdim=True)

    beats_leader = behind / sd.square().add_(sd.gather(-1, leader).square()).sqrt_()
    log_chance = chance.clamp_min_(1e-300).log_()
    decided = (log_chance.gather(-1, leader) > -TAIL_MASS).squeeze(-1)
    if decided.any():
        pairwise = torch.special.log_ndtr(beats_leader[decided].clamp_min(-1e4))
        log_chance[decided] = pairwise.scatter(-1, leader[decided], 0.0).log_softmax(-1)
    return log_chance


def top_two(log_best: Tensor, coin: float) -> Tensor:
    """Log of `p_a (coin + (1 - coin) sum_{b != a} p_b / (1 - p_b))`, from log p (..., n_arms)."""
    if coin == 1 or log_best.shape[-1] == 1:
        return log_best
    log_top, leader = log_best.max(-1, keepdim=True)
    log_rivals = log_best.scatter(-1, leader, -math.inf)
    # The leader's odds overflow as its p nears 1, but p_a / (1 - p_leader) never does.
    challenger, rivals = log_rivals.softmax(-1), log_rivals.exp()
    odds = rivals / (1 - rivals)
    others = odds.sum(-1, keepdim=True) - odds
    second = log_best.exp() * others + log_top.exp() * challenger
    return (coin * log_best.exp() + (1 - coin) * second).clamp_min_(1e-300).log_()


@codec.registered("TopTwoPolicy")
@dataclass(frozen=True)
class TopTwoPolicy:
    """Top-Two probabilities for each unit, from independent stand-ins for the arms.

    Where shared terms tie the arms closely, joint `draws` decide, and the stand-ins weigh as
    one more draw, which keeps the challenger when no draw finds it.
    """

    mean: Tensor  # (..., n_arms, n_columns)
    covariance: Tensor  # (..., n_arms, n_columns, n_columns)
    draws: Tensor  # (..., n_draws, n_arms, n_columns); n_draws may be 0
    coin: float

    def log_best(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        """Log probability that each allowed arm is the unit's best, (..., n_units, n_arms)."""
        n_draws, n_arms = self.draws.shape[-3:-1]
        mean = design @ self.mean.mT
        variance = quadratic_form(design, self.covariance)
        # A unit on which the arms cannot differ would divide by zero.
        sd = variance.maximum(1e-12 * variance.amax(-1, keepdim=True)).add_(1e-60).sqrt_()
        log_best = log_chance_best(mean if allowed is None else mean.where(allowed, BARRED), sd)
        if allowed is not None:
            log_best = log_best.where(allowed, BARRED)
        if n_draws == 0:
            return log_best
        drawn = (design @ self.draws.flatten(-3, -2).mT).unflatten(-1, (n_draws, n_arms))
        if allowed is not None:
            drawn.masked_fill_(~allowed.unsqueeze(-2), BARRED)
        winner = drawn.max(-1).indices
        wins = torch.zeros_like(mean).scatter_add_(-1, winner, mean.new_ones(()).expand_as(winner))
        return torch.logaddexp(wins.log(), log_best) - math.log(n_draws + 1)

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        n_draws, n_arms = self.draws.shape[-3:-1]
        return by_row_blocks(
            lambda rows, mask: top_two(self.log_best(rows, mask), self.coin),
            n_arms * max(GRID_CELLS, n_draws // 4),
            design,
            allowed,
        )


def _joint_draws(posterior: Posterior, n_draws: int, generator: torch.Generator) -> Tensor:
    """Antithetic coefficient draws, (..., n_draws, n_arms, n_columns)."""
    n_arms, _, n_factors = posterior.shared.shape[-3:]
    n_own = posterior.own.shape[-1]
    normal = normal_draws(n_draws // 2, n_factors + n_arms * n_own, generator)
    normal = torch.cat([normal, -normal], -1).to(posterior.mean)
    own = normal[n_factors:].view(n_arms, n_own, n_draws)
    draws = posterior.mean[..., None] + posterior.deviations(own, normal[:n_factors])
    return draws.movedim(-1, -3).contiguous()


def top_two_policy(
    posterior: Posterior, generator: torch.Generator, *, coin: float = 0.5
) -> TopTwoPolicy:
    """Top-Two sampling of each unit's best arm; `coin=1` is plain Linear Thompson sampling."""
    own = posterior.own @ posterior.own.mT
    own_size = own.diagonal(dim1=-2, dim2=-1).sum(-1)
    # What all arms share cannot change the winner. The rest is measured from a precision-weighted
    # centre and scaled so that, for two arms, the contrast's variance is exact.
    pull = own_size.clamp_min(1e-300).log().neg().softmax(-1)[..., None, None]
    centred = posterior.shared - (pull * posterior.shared).sum(-3, keepdim=True)
    tied = centred @ centred.mT / (1 - pull).clamp_min(1e-12)
    tied_size = tied.diagonal(dim1=-2, dim2=-1).sum(-1)
    share = float((tied_size / (tied_size + own_size).clamp_min(1e-300)).mean())

    n_arms, n_columns = posterior.mean.shape[-2:]
    limit, n_draws = (TIED_SHARE, DRAWS)
    if n_columns == 1:
        limit, n_draws = (TIED_SHARE_ONE_CONTEXT, DRAWS_ONE_CONTEXT)
    if n_arms > 2 and share > limit:
        draws = _joint_draws(posterior, n_draws, generator)
    else:
        draws = posterior.mean.unsqueeze(-3)[..., :0, :, :]
    return TopTwoPolicy(posterior.mean, own + tied, draws, coin)


def deconfounded_policy(
    posterior: Posterior,
    context: Tensor,
    generator: torch.Generator,
    *,
    coin: float = 0.5,
    best_k: int = 1,
    allowed: Tensor | None = None,
) -> Policy:
    """Top-Two sampling of the best arm at the population's mean `context` (..., n_columns).

    For the best k arms, the challengers are those whose membership is most in doubt.
    """
    overall = posterior.at(context)
    constant = torch.ones_like(context[..., None, :1])
    mask = None if allowed is None else allowed.unsqueeze(-2)
    single = top_two_policy(overall, generator, coin=coin).log_weights(constant, mask).squeeze(-2)
    if best_k == 1:
        return fixed_policy(single)
    draws = _joint_draws(overall, DRAWS_ONE_CONTEXT, generator).squeeze(-1)
    draws = draws if mask is None else draws.where(mask, BARRED)
    inside = (draws >= draws.topk(best_k).values[..., -1:]).to(draws).mean(-2)
    doubt = inside * (1 - inside) + single.exp() / DRAWS_ONE_CONTEXT
    doubt = doubt / doubt.sum(-1, keepdim=True)
    return fixed_policy((coin * inside / best_k + (1 - coin) * doubt).log())


@codec.registered("TopTwo")
@dataclass(frozen=True, kw_only=True)
class TopTwo:
    """Gives the sampled best arm with probability `coin`, and otherwise its challenger."""

    coin: float = 0.5

    def __post_init__(self) -> None:
        if not (isinstance(self.coin, Real) and 0 < self.coin <= 1):
            raise InputError(f"coin is {self.coin}; it must be above 0 and at most 1.")

    def plan(self, batch: NextBatch, generator: torch.Generator) -> Plan:
        require_small(*batch.known.shape)
        if (plan := batch.foregone()) is not None:
            return plan
        posterior, sample = batch.belief.posterior, batch.sample
        decision = sample.decision
        allowed = None if decision.offset is None else decision.offset.isfinite().any(-2)
        units_differ = posterior.mean.shape[-1] > 1 or decision.targets.shape[-2] > 1
        if sample.goal == "policy" and units_differ:
            return Plan(
                in_basis(top_two_policy(posterior, generator, coin=self.coin), batch.belief)
            )
        context = decision.targets[..., 0, :]
        return Plan(
            deconfounded_policy(
                posterior,
                context,
                generator,
                coin=self.coin,
                best_k=decision.best_k,
                allowed=allowed,
            )
        )
