"""The arms of the next batch in a searched space: some of the experiment's, and some new ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, islice
from typing import Self, TypeVar

import numpy as np
import torch
from ax.core.batch_trial import BatchTrial
from scipy.stats import norm
from torch import Tensor

from ax_rho.allocators.interface import Uniform
from ax_rho.allocators.new_arms import POOL, SPREAD_POINTS, Aim, Search, spread_out
from ax_rho.data.arm_readings import exact_arms
from ax_rho.data.arms import Arms, key_of
from ax_rho.data.cube import Cube
from ax_rho.data.evidence import Evidence, evidence_of
from ax_rho.data.goals import Target
from ax_rho.data.population import target_population
from ax_rho.data.search_space import Parameters
from ax_rho.data.snapshot import Snapshot
from ax_rho.models.checkpoints import amounts_of
from ax_rho.models.default import basis_of
from ax_rho.models.fitting import belief, observations_of
from ax_rho.models.linear import statistics_of
from ax_rho.models.statistics import Statistics
from ax_rho.models.structure import points_of
from ax_rho.models.surface import Surface, learn_surface

# Unless Ax says how many, a batch has this many arms for each parameter, if it has the units.
ARMS_PER_PARAMETER, LEAST_UNITS = 16, 30
# With fewer arms measured, points are spread out. A batch with fewer only adds to earlier arms.
FEW_ARMS = 4
# For learning, and for earning: the multiple of the model's doubt under which arms are chosen,
# which makes up for lengths that were taken as known; and the share of a batch that is even.
SPREADS, FLOORS = (1.4, 0.7), (0.9, 0.1)
LEAST_SHARE = 0.05  # of an even one. An arm that limits leave less is taken out of the batch.
MOST_PEOPLE = 32  # for whom arms are sought, where each person gets their own

Result = TypeVar("Result")


@dataclass(frozen=True)
class Offer:
    """The arms for a batch. New ones join the experiment only through the trial that has them."""

    snapshot: Snapshot
    required: Sequence[Parameters]
    chosen: Sequence[Parameters]

    @property
    def view(self) -> Snapshot:
        """The experiment with these arms in use, and no others."""
        offered, settings = [*self.required, *self.chosen], self.snapshot.settings
        arms = self.snapshot.arms.with_new(offered)
        live = torch.zeros_like(arms.live)
        live[[arms.index(arm) for arm in offered]] = True
        if settings.floor is None:
            settings = replace(settings, floor=_by_earn(self.snapshot, FLOORS))
        return replace(self.snapshot, arms=replace(arms, live=live), settings=settings)

    def planned(
        self, plan: Callable[[Snapshot], Result], shares_of: Callable[[Result], Tensor]
    ) -> tuple[Snapshot, Result]:
        """A view and its plan, without the chosen arms whose shares are too small to measure."""
        result = plan(view := self.view)
        shares = shares_of(result)[[view.arms.index(arm) for arm in self.chosen]]
        if (enough := shares > LEAST_SHARE * shares.mean()).all():
            return view, result
        fewer = replace(self, chosen=[*compress(self.chosen, enough.tolist())])
        return fewer.planned(plan, shares_of)


def _by_earn(snapshot: Snapshot, ends: tuple[float, float]) -> float:
    return float(np.interp(getattr(snapshot.allocator, "earn", 0.0), (0, 1), ends))


def arm_count(snapshot: Snapshot, n_units: float | None = None) -> int:
    """How many arms a batch should have. More of them, with fewer units each, show more shape."""
    if not snapshot.arms.is_searched:
        return int(snapshot.arms.live.sum())
    count = ARMS_PER_PARAMETER * len(snapshot.arms.varying)
    if n_units is not None:
        count = min(count, max(FEW_ARMS, int(n_units // LEAST_UNITS)))
    return min(count, snapshot.settings.continuous_arms)


def _statistics(evidence: Evidence) -> Statistics:
    """The default model's sums, which it keeps."""
    seen = observations_of(evidence)
    if seen.prior is not None:
        return statistics_of(seen)
    return statistics_of(seen, basis_of(seen), amounts_of(seen))


def surface_of(evidence: Evidence) -> tuple[Surface, Tensor]:
    """The kernel that the model learns from some evidence, and the arm of each of its cells."""
    cells, arms = evidence.kept(
        "surface cells", lambda: points_of(evidence.log.arms).cells(_statistics(evidence))
    )
    return learn_surface(cells), arms


def _objective(snapshot: Snapshot, target: Target, least: float | None) -> Aim:
    evidence = evidence_of(snapshot, target)
    (surface, arms), by_person = surface_of(evidence), None
    if snapshot.settings.goal == "policy" and snapshot.encoding.width > 1 and evidence.units:
        people = target_population(snapshot, None)[0].resampled(MOST_PEOPLE)
        means = belief(evidence).predict(people.design).cpu()[:, arms].T
        by_person = means - means.mean(0) - means.mean(1, keepdim=True) + means.mean()
    return Aim(surface, evidence.scale, least, by_person=by_person)


def _search(snapshot: Snapshot, cube: Cube, points: Tensor, seed: int) -> Search:
    goals, control, bounds = snapshot.goals, snapshot.arms.status_quo, []
    baseline = -torch.ones_like(points[:1]) if control is None else points[[control]]
    for constraint in goals.constraints:
        if not constraint.known and (evidence := evidence_of(snapshot, constraint.target)).exists:
            surface, sign = surface_of(evidence)[0], -constraint.sign
            ratio = constraint.ratio(evidence.scale * float(surface.cells.mean.mean()))
            bounds.append(Aim(surface, sign * evidence.scale, sign * constraint.value, ratio))
    least = {c.target[0][0]: -c.sign * c.value for c in goals.thresholds if c.change is None}
    targets: list[Target] = [(term,) for term in goals.several] or [goals.objective]
    return Search(
        cube=cube,
        objectives=[_objective(snapshot, t, least.get(t[0][0])) for t in targets],
        bounds=bounds,
        baseline=baseline,
        sigmas=float(norm.ppf(snapshot.settings.confidence)),
        spread=_by_earn(snapshot, SPREADS),
        generator=torch.Generator().manual_seed(seed),
    )


@dataclass(frozen=True)
class _Standing:
    """Masks (n_arms,) of the experiment's arms, and of those just given to other trials."""

    arms: Arms
    is_open: Tensor  # in use, with any fixed values
    measured: Tensor
    exact: Tensor  # measured without noise
    awaited: Tensor  # their first result is on its way, or their one-arm trial gave none
    untried: Tensor  # open, and waiting for a first trial

    @classmethod
    def of(cls, snapshot: Snapshot, fixed: Parameters, pending: Sequence[Parameters]) -> Self:
        arms = snapshot.arms.with_new(pending)
        measured, exact, awaited, tried = torch.zeros(4, len(arms), dtype=torch.bool)
        if (evidence := evidence_of(snapshot, snapshot.goals.objective)).exists:
            measured[_statistics(evidence).weight.nonzero()[:, 0].cpu()] = True
            exact[exact_arms(evidence.readings)] = True
        awaited[[*map(arms.index, pending)]] = True
        for trial in snapshot.trials:
            is_over = isinstance(trial, BatchTrial) and trial.status.is_terminal
            (tried if is_over else awaited)[
                [arms.positions_by_name[n] for n in trial.arms_by_name]
            ] = True
        is_open = arms.matching(fixed)
        untried = is_open & ~(measured | awaited | tried)
        return cls(arms, is_open, measured, exact, awaited & ~measured, untried)

    def listed(self, mask: Tensor) -> list[Parameters]:
        return [self.arms.parameters[row] for row in mask.nonzero()[:, 0].tolist()]


def _required(snapshot: Snapshot, known: _Standing, most: int, has_units: bool) -> Tensor:
    """The untried arms, and one through which a batch is compared with the others."""
    required, earlier = known.untried.clone(), known.is_open & known.measured
    if most > 1 and (control := known.arms.status_quo) is not None and known.is_open[control]:
        required[control] = True
    elif has_units and earlier.any():
        surface = surface_of(evidence := evidence_of(snapshot, snapshot.goals.objective))[0]
        means = evidence.scale * surface.means(points_of(known.arms).points)
        required[means.where(earlier, -np.inf).argmax()] = True
    elif has_units and known.is_open.any():
        required[known.is_open.int().argmax()] = True
    return required & (required.cumsum(0) <= most)


def _ranked(
    snapshot: Snapshot, cube: Cube, known: _Standing, required: Tensor, most: int, seed: int
) -> tuple[list[Parameters], Iterator[Parameters]]:
    """The arms that are worth adding to the `required` ones, and then the next best."""
    positions, wanted = points_of(known.arms).points, most - int(required.sum())
    search, is_even = None, isinstance(snapshot.allocator, Uniform)
    if (known.measured & known.arms.live).sum() >= FEW_ARMS and not is_even:
        search = _search(snapshot, cube, positions, seed)
        new = search.pool(positions[known.is_open], cube.spread(max(SPREAD_POINTS, most), seed))
    else:
        new = cube.spread(max(POOL, 2 * most), seed)
    new = new.besides(positions.numpy())
    points = torch.cat([positions, torch.from_numpy(new.positions)])

    def with_new(mask: Tensor, value: bool = False) -> Tensor:
        return torch.cat([mask, torch.full((len(new),), value)])

    def arm_at(row: int) -> Parameters:
        beyond = row - len(positions)
        return known.arms.parameters[row] if beyond < 0 else cube.arm(new.values[beyond])

    if search is None:
        drawn = with_new(known.measured | known.awaited | required)
        is_open = with_new(known.is_open & ~required, True)
        chosen, rest = spread_out(points, torch.from_numpy(cube.is_level), is_open, drawn, wanted)
    else:
        # A batch that is to earn must hold the best arms itself, whatever other batches hold.
        earns = most >= FEW_ARMS and getattr(snapshot.allocator, "earn", 0.0) > 0
        drawn = required | (known.awaited & (not earns))
        settled = known.is_open & known.measured & (known.exact | (most < FEW_ARMS))
        is_open = with_new(known.is_open & ~known.exact & ~drawn, True)
        chosen, rest = search.choose(points, is_open, with_new(drawn), with_new(settled), wanted)
    return [*map(arm_at, chosen)], map(arm_at, rest)


def _for_limits(snapshot: Snapshot, ranked: Iterable[Parameters]) -> list[Parameters]:
    """For each set of arms that a limit names, the best in it; and the best outside them all."""
    settings = snapshot.settings
    named = [*settings.eligible, *settings.capacity, *(share.arm for share in settings.shares)]
    if not (selectors := [selector for selector in named if selector is not None]):
        return []
    arms = snapshot.arms.with_new(ranked := list(ranked))
    masks = torch.stack([arms.select(each)[[*map(arms.index, ranked)]] for each in selectors])
    return [ranked[int(side.int().argmax())] for side in (*masks, ~masks.any(0)) if side.any()]


def propose(
    snapshot: Snapshot,
    count: int | None,
    *,
    n_units: float | None = None,
    fixed: Parameters | None = None,
    pending: Sequence[Parameters] = (),
) -> Offer:
    """The arms for the next batch.

    Args:
        snapshot: An experiment whose space is searched.
        count: How many, the status quo included; by default as many as are worth trying.
        n_units: The batch's size, if it has units.
        fixed: Values that the arms must have.
        pending: Arms just given to trials that are not on the experiment yet.
    """
    cube, most = Cube(snapshot.arms.space, fixed or {}), count or arm_count(snapshot, n_units)
    known = _Standing.of(snapshot, cube.held, pending)
    in_use = known.listed(known.is_open)
    if isinstance(snapshot.allocator, Uniform) and count is None and snapshot.batches_run():
        return Offer(snapshot, in_use, [])  # An even split keeps to its first arms.
    required = _required(snapshot, known, most, n_units is not None)
    seed = snapshot.salt("proposals", snapshot.next_index, len(pending)) % 2**31
    chosen, rest = _ranked(snapshot, cube, known, required, most, seed)
    first = known.listed(required)
    chosen += islice(rest, max(0, (count or min(most, 2)) - len(first) - len(chosen)))
    if most > 1:
        first += _for_limits(snapshot, chain(first, chosen, rest, in_use))
    first = list({key_of(arm): arm for arm in first}.values())
    chosen = [arm for arm in chosen if arm not in first][: max(0, most - len(first))]
    if snapshot.settings.sticky:  # People who return keep their arms.
        first += [arm for arm in in_use if arm not in first]
    if not (first or chosen):  # Every arm that the fixed values leave has been tried.
        first = [cube.arm(cube.spread(POOL, seed).values[0])]
    return Offer(snapshot, first, chosen)
