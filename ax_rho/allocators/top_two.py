"""Linear Top-Two Thompson sampling (Qin and Russo 2023), with computed probabilities."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import torch
from torch import Tensor

from ax_rho.allocators.contenders import Contenders
from ax_rho.allocators.interface import (
    NEGLIGIBLE_GAIN,
    NextBatch,
    Plan,
    Policy,
    fixed_policy,
    in_basis,
)
from ax_rho.allocators.roots import standardised
from ax_rho.data.tables import codec
from ax_rho.errors import InputError
from ax_rho.linalg import by_columns, by_row_blocks, normal_draws, quadratic_form
from ax_rho.models.belief import require_small
from ax_rho.models.posterior import Posterior

# The grid's cells, and its reach in standard deviations, in double and in single precision.
GRID_CELLS, GRID_REACH = 16, 4.0
ROUGH_CELLS, ROUGH_REACH = 8, 3.0
# Batches with more units times arms than this are scored roughly, which is several times faster.
MOST_PRECISE_SCORES = 100_000
# Below this chance that the leader loses, the grid misses the tail and pairwise odds take over.
TAIL_MASS = 2e-3
# Above these shares of contrast variance from shared terms, arms are too tied for quadrature.
TIED_SHARE, TIED_SHARE_ONE_CONTEXT = 0.3, 0.03
DRAWS, ROUGH_DRAWS, DRAWS_ONE_CONTEXT = 256, 32, 4096
BARRED = -1e100
# With over twice this many columns, each arm's variance comes from this many mixtures of them.
SKETCH_COLUMNS = 48
# Smaller chances are raised to these, as their products would be slow denormals, or zero.
LEAST_CHANCE = {torch.float64: 1e-300, torch.float32: 1e-30}


def _minus_log_cdf(points: Tensor, mean: Tensor, sd: Tensor) -> Tensor:
    """`-log F(points)` for the distribution function F of each normal."""
    if sd.dtype == torch.float64:
        slope = (sd * math.sqrt(2)).reciprocal_()
        # Clamped where an arm's chance of lying above is already lost in rounding.
        argument = torch.addcmul(mean * slope, slope, -points).clamp_min_(-6)
        return argument.erfc_().mul_(0.5).log_().neg_()
    # A least-squares fit, `2^(a - b u - u^3)` with u linear in the standard score, gives F
    # within 0.003 at a fraction of the cost of erfc and log.
    a, b, scale, shift = sd.new_tensor([2.2723, 2.6053, 0.3516, 0.8423])
    slope = scale / sd
    u = torch.addcmul(torch.addcmul(shift, mean, slope, value=-1), slope, points).clamp_max_(3.3)
    cubic = torch.addcmul(b, u, u)
    return torch.addcmul(a, cubic, u, value=-1, out=cubic).exp2_()


def _log_tail(gap: Tensor) -> Tensor:
    """The log of the chance that a standard normal exceeds `gap` >= 0."""
    if gap.dtype == torch.float64:
        return torch.special.log_ndtr(-gap)
    # The density times a bound on Mills' ratio, which is exact at 0 and within 6% throughout.
    square = gap.square()
    return (
        (square + 8 / math.pi)
        .sqrt_()
        .add_(gap)
        .mul_(math.sqrt(math.pi / 2))
        .log_()
        .neg_()
        .sub_(square, alpha=0.5)
    )


def _grid(behind: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """Points (n_cells + 1, ..., 1) that span the maximum, and the means on the same scale.

    The maximum starts with the arm whose lower reach is highest. Cells are finest around that
    arm, and widen above it, where only wider arms can be.
    """
    rough = sd.dtype == torch.float32
    cells, reach = (ROUGH_CELLS, ROUGH_REACH) if rough else (GRID_CELLS, GRID_REACH)
    anchor = torch.sub(behind, sd, alpha=reach).max(-1, keepdim=True).indices
    mean, unit = behind - behind.gather(-1, anchor), 2 * sd.gather(-1, anchor)
    high = (torch.add(mean, sd, alpha=reach).amax(-1, keepdim=True) / unit).asinh_()
    low = torch.full_like(high, math.asinh(-reach / 2))
    if rough:  # The maximum of many arms starts far above any one's reach: waste no cells there.
        inner = torch.lerp(low, high, 0.4)
        log_all_below = -_minus_log_cdf(unit * inner.sinh(), mean, sd).sum(-1, keepdim=True)
        low = inner.where(log_all_below < math.log(2 * TAIL_MASS), low)
    steps = torch.linspace(0, 1, cells + 1, dtype=sd.dtype, device=sd.device)
    growth = torch.addcmul(low, high - low, steps.view(-1, *[1] * sd.dim())).exp_()
    return (growth - 1 / growth).mul_(unit / 2), mean


def log_chance_best(mean: Tensor, sd: Tensor, *, rough: bool = False) -> Tensor:
    """Log probability that each of independent normals (..., n_arms) is the largest.

    The range of the maximum is cut into cells. With F_a arm a's distribution function, F their
    product and d the change over a cell,

        chance_a = sum over cells of dF * d(log F_a) / d(log F),

    which always sums to one. With `rough`, cells are fewer and the result is single precision.
    """
    top, leader = mean.max(-1, keepdim=True)
    behind = mean - top
    if rough:
        widest = sd.amax(-1, keepdim=True)
        behind = behind.div_(widest).clamp_min_(-1e6).float()
        sd = (sd / widest).float().clamp_min_(1e-6)
    grid, mean = _grid(behind, sd)
    by_arm = _minus_log_cdf(grid, mean, sd)
    log_all_below = -by_arm.sum(-1, keepdim=True)
    least = LEAST_CHANCE[sd.dtype]
    share = log_all_below.exp().diff(dim=0) / log_all_below.diff(dim=0).clamp_min(least)
    # Summation by parts: differencing the short vector is cheaper than differencing every arm.
    none = torch.zeros_like(share[:1])
    edge = share.diff(dim=0, prepend=none, append=none)
    chance = by_arm.mul_(edge).sum(0).clamp_min_(0)
    log_chance = chance.div_(chance.sum(-1, keepdim=True)).clamp_min_(least).log_()

    decided = (log_chance.gather(-1, leader) > -TAIL_MASS).squeeze(-1)
    if decided.any():
        behind, sd, leader = behind[decided], sd[decided], leader[decided]
        gap = behind.neg_().div_(sd.square().add_(sd.gather(-1, leader).square()).sqrt_())
        pairwise = _log_tail(gap.clamp_max_(1e4)).scatter_(-1, leader, 0.0)
        log_chance[decided] = pairwise.log_softmax(-1)
    return log_chance


def top_two(log_best: Tensor, coin: float) -> Tensor:
    """Log of `p_a (coin + (1 - coin) sum_{b != a} p_b / (1 - p_b))`, from log p (..., n_arms)."""
    if coin == 1 or log_best.shape[-1] == 1:
        return log_best
    least = math.log(LEAST_CHANCE[log_best.dtype])
    log_top, leader = log_best.max(-1, keepdim=True)
    log_rivals = log_best.scatter(-1, leader, -math.inf)
    # The leader's odds overflow as its p nears 1, but p_a / (1 - p_leader) never does.
    challenger = (log_rivals - log_rivals.amax(-1, keepdim=True)).clamp_min_(least).exp_()
    challenger *= (1 - coin) * log_top.exp() / challenger.sum(-1, keepdim=True)
    best = log_best.clamp_min(least).exp_()
    odds = best.div(1 - best).scatter_(-1, leader, 0.0)
    others = odds.sum(-1, keepdim=True) - odds
    return challenger.addcmul_(best, others.mul_(1 - coin).add_(coin)).log_()


@codec.registered("TopTwoPolicy")
@dataclass(frozen=True)
class TopTwoPolicy:
    """Top-Two probabilities for each unit, from independent stand-ins for the arms.

    Where shared terms tie the arms closely, joint `draws` decide, and the stand-ins weigh as
    one more draw, which keeps the challenger when no draw finds it.
    """

    mean: Tensor  # (..., n_arms, n_columns)
    covariance: Tensor | None  # (..., n_arms, n_columns, n_columns), or else `roots`
    draws: Tensor  # (..., n_draws, n_arms, n_columns); n_draws may be 0
    coin: float
    rough: bool = False  # see `log_chance_best`
    roots: Tensor | None = None  # (..., n_arms, n_columns, any): the covariance is R R'
    tied: Tensor | None = None  # (...,), bool: of problems side by side, those that use `draws`

    def variance(self, design: Tensor) -> Tensor:
        if self.covariance is not None:
            return quadratic_form(design, self.covariance).clamp_min_(0)  # Rounding may pass 0.
        assert self.roots is not None
        return torch.linalg.vector_norm(design.unsqueeze(-3) @ self.roots, dim=-1).square_().mT

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        n_draws, n_arms = self.draws.shape[-3:-1]

        def compute(rows: Tensor, mask: Tensor | None, wins: Tensor | None) -> Tensor:
            log_best = self._by_stand_ins(rows, mask)
            if wins is not None:
                drawn = torch.logaddexp(wins.to(log_best).log_(), log_best) - math.log(n_draws + 1)
                tied = self.tied
                log_best = drawn if tied is None else drawn.where(tied[..., None, None], log_best)
            return top_two(log_best, self.coin).to(rows)

        wins = self._wins(design, allowed) if n_draws else None
        return by_row_blocks(compute, grid_width(n_arms, self.rough), design, allowed, wins)

    def _by_stand_ins(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        """Log probability that each allowed arm is the unit's best, (..., n_units, n_arms)."""
        mean = by_columns(design @ self.mean.mT)
        variance = by_columns(self.variance(design))
        # A unit on which the arms cannot differ would divide by zero.
        sd = variance.clamp_min_(1e-12 * variance.amax(-1, keepdim=True)).add_(1e-60).sqrt_()
        barred = None if allowed is None else (~allowed).to(mean).mul_(BARRED)
        log_best = log_chance_best(mean if barred is None else mean + barred, sd, rough=self.rough)
        return log_best if barred is None else (log_best + barred).clamp_min_(-1e30).to(log_best)

    def _wins(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        """How many of the joint draws each arm wins, (..., n_units, n_arms)."""
        draws = self.draws
        if self.rough and design.shape[-2] > 1:
            design, draws = _in_single_precision(design, draws)
        by_arm = draws.transpose(-3, -2)
        stacked = by_arm.flatten(-3, -2).mT.contiguous()

        def count(rows: Tensor, mask: Tensor | None) -> Tensor:
            drawn = (rows @ stacked).unflatten(-1, by_arm.shape[-3:-1])
            if mask is not None:
                drawn += mask.to(drawn).log_()[..., None]
            won = drawn.ge_(drawn.amax(-2, keepdim=True))
            return won.div_(won.sum(-2, keepdim=True)).sum(-1)  # Ties share a draw.

        return by_row_blocks(count, stacked.shape[-1] // 2, design, allowed)


def _in_single_precision(design: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Rows and draws with the same winners, less the common parts that would cost them digits."""
    centre = design.mean(-2, keepdim=True)
    centre[..., 0] = 0
    spread = (design := design - centre).abs().amax(-2, keepdim=True).clamp_min(1e-300)
    draws = draws - draws.mean(-2, keepdim=True)
    draws[..., 0] += (draws * centre.unsqueeze(-2)).sum(-1)
    draws *= spread.unsqueeze(-2)
    return (design / spread).float(), (draws / draws.abs().amax().clamp_min(1e-300)).float()


def grid_width(n_arms: int, rough: bool) -> int:
    """How many doubles' worth of memory `log_chance_best` works through for one unit."""
    return n_arms * (ROUGH_CELLS // 2 if rough else GRID_CELLS)


def _joint_draws(posterior: Posterior, n_draws: int, generator: torch.Generator) -> Tensor:
    """Antithetic coefficient draws, (..., n_draws, n_arms, n_columns)."""
    n_arms, _, n_factors = posterior.shared.shape[-3:]
    n_own = posterior.own.shape[-1]
    normal = normal_draws(n_draws // 2, n_factors + n_arms * n_own, generator)
    normal = torch.cat([normal, -normal], -1).to(posterior.mean)
    own = normal[n_factors:].view(n_arms, n_own, n_draws)
    draws = posterior.mean[..., None] + posterior.deviations(own, normal[:n_factors])
    return draws.movedim(-1, -3).contiguous()


def independent_ties(posterior: Posterior) -> Tensor:
    """Loadings (..., n_arms, n_columns, n_factors) that may be treated as each arm's own.

    What all arms share cannot change the winner. The rest is measured from a precision-weighted
    centre and scaled so that, for two arms, the contrast's variance is exact.
    """
    own_size = torch.linalg.matrix_norm(posterior.own, keepdim=True).square()
    pull = own_size.clamp_min(1e-300).log().neg().softmax(-3)
    centred = posterior.shared - (pull * posterior.shared).sum(-3, keepdim=True)
    return centred.mul_((1 - pull).clamp_min(1e-12).rsqrt())


def _sketch(roots: Tensor, context: Tensor, generator: torch.Generator) -> Tensor:
    """`SKETCH_COLUMNS` mixtures of each root's columns, with the same `|x' R|^2` on average.

    That is exact at `context` (..., n_columns), and within about a fifth elsewhere.
    """
    exact = torch.nn.functional.normalize(context[..., None, None, :] @ roots, dim=-1, eps=1e-150)
    mix = torch.randn(roots.shape[-1], SKETCH_COLUMNS - 1, generator=generator).to(roots)
    mix = (mix - exact.mT @ (exact @ mix)) / math.sqrt(SKETCH_COLUMNS - 1)
    return roots @ torch.cat([exact.mT, mix], -1)


def top_two_policy(
    posterior: Posterior,
    generator: torch.Generator,
    *,
    coin: float = 0.5,
    n_units: float = 1,
    context: Tensor | None = None,
) -> TopTwoPolicy:
    """Top-Two sampling of each unit's best arm; `coin=1` is plain Linear Thompson sampling.

    `n_units` is the size of the batch that it is for. Given that batch's mean `context`, the
    variances are sketched.
    """
    posterior = standardised(posterior)[0]
    tied = independent_ties(posterior)
    own_size, tied_size = (torch.linalg.matrix_norm(r).square() for r in (posterior.own, tied))
    share = (tied_size / (tied_size + own_size).clamp_min(1e-300)).mean(-1)

    n_arms, n_columns = posterior.mean.shape[-2:]
    rough = n_units * n_arms > MOST_PRECISE_SCORES
    limit, n_draws = TIED_SHARE, ROUGH_DRAWS if rough else DRAWS
    if n_columns == 1:
        limit, n_draws = (TIED_SHARE_ONE_CONTEXT, DRAWS_ONE_CONTEXT)
    is_tied = (share > limit) & (n_arms > 2)
    draws = posterior.mean.unsqueeze(-3)[..., :0, :, :]
    if is_tied.any():
        draws = _joint_draws(posterior, n_draws, generator)
    only = is_tied if is_tied.dim() else None
    roots = torch.cat([posterior.own, tied], -1)
    if context is None:
        return TopTwoPolicy(posterior.mean, roots @ roots.mT, draws, coin, rough, None, only)
    roots = _sketch(roots, context, generator) if roots.shape[-1] > SKETCH_COLUMNS else roots
    return TopTwoPolicy(posterior.mean, None, draws, coin, rough, roots, only)


def sampled_for(
    batch: NextBatch, posterior: Posterior, generator: torch.Generator, coin: float
) -> Policy:
    """`top_two_policy` for the next batch, from a posterior in its belief's basis."""
    wide = posterior.mean.shape[-1] > 2 * SKETCH_COLUMNS
    context = batch.sample.design.mean(-2) if wide else None
    policy = top_two_policy(posterior, generator, coin=coin, n_units=batch.n_units, context=context)
    return in_basis(policy, batch.belief)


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
    overall = standardised(posterior.at(context))[0]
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


def contending_policy(batch: NextBatch, contenders: Contenders, coin: float) -> Policy:
    """Top-Two sampling of what is best within the bounds, under a random weighting.

    For a frontier of arms, the challengers are those whose place on it is most in doubt.
    """
    if not contenders.stakes.mixes:
        wins = contenders.wins
        pairs = top_two(wins.clamp_min(LEAST_CHANCE[wins.dtype]).log(), coin)
        if len(contenders.stakes.objectives) == 1:
            return fixed_policy(pairs)
        inside = contenders.on_frontier
        doubt = inside * (1 - inside) + pairs.exp() / DRAWS_ONE_CONTEXT
        return fixed_policy((coin * wins + (1 - coin) * doubt / doubt.sum()).log())
    rules = contenders.policies[1]
    errors = (rules - rules.mean(0)).movedim(0, -1)
    rough = batch.n_units * rules.shape[1] > MOST_PRECISE_SCORES
    draws = rules[: ROUGH_DRAWS if rough else None].contiguous()
    policy = TopTwoPolicy(rules.mean(0), errors @ errors.mT / len(rules), draws, coin, rough)
    return in_basis(policy, batch.belief)


@codec.registered("TopTwo")
@dataclass(frozen=True, kw_only=True)
class TopTwo:
    """Gives the sampled best arm with probability `coin`, and otherwise its challenger."""

    coin: float = 0.5
    plans_frontier: ClassVar[bool] = True
    plans_on: ClassVar[str] = "live"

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
        contenders = Contenders.of(decision, generator)
        if contenders:
            policy = contending_policy(batch, contenders, self.coin)
        elif sample.goal == "policy" and units_differ:
            policy = sampled_for(batch, posterior, generator, self.coin)
        else:
            policy = deconfounded_policy(
                posterior,
                decision.targets[..., 0, :],
                generator,
                coin=self.coin,
                best_k=decision.best_k,
                allowed=allowed,
            )
        if self.coin == 1:  # Plain Thompson sampling is for earning.
            return Plan(policy)
        plan = batch.measuring(Plan(policy), contenders=contenders)
        # A coin that favours the leader asks for earnings too; and `doubt` knows one metric only.
        if self.coin > 0.5 or contenders:
            return plan
        margin_sd, most_gain = decision.doubt(posterior)
        return batch.even_where(most_gain <= NEGLIGIBLE_GAIN * margin_sd, plan)
