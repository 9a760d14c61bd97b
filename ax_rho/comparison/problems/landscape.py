"""Problems with continuous parameters, whose batches report a mean and its error for each arm."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
import torch
from botorch.test_functions import Branin, Hartmann
from scipy.optimize import minimize
from scipy.stats import qmc

from ax_rho.comparison.problems.problem import require_count, require_flag, require_numbers
from ax_rho.errors import InputError

Surface = Callable[[np.ndarray], np.ndarray]  # from points (n, dimensions) of the unit cube to (n,)

WAVES, SHORTEST, LONGEST = 200, 0.3, 1.5  # of a random surface, and its lengths
SURVEY_POINTS, CLIMBS = 8192, 10  # to standardise a surface, and to find its top
# The guardrail's metric: its mean, the multiple of the status quo's that it must keep, and its
# correlation with the objective, which makes the bound bind.
GUARD_LEVEL, GUARD_RATIO, GUARD_CORRELATION = 10.0, 0.95, -0.5


def _known(function: Any) -> Surface:
    low, high = function.bounds
    return lambda x: -function.evaluate_true(low + (high - low) * torch.tensor(x)).numpy()


def _booth(x: np.ndarray) -> np.ndarray:
    return -np.square((20 * x - 10) @ [[1, 2], [2, 1]] - [7, 5]).sum(-1)


def _waves(dimensions: int, rng: np.random.Generator) -> Surface:
    """About a draw of a Gaussian process, with another length in each dimension."""
    lengths = rng.permutation(np.geomspace(SHORTEST, LONGEST, dimensions))
    slopes, phases = rng.normal(size=(WAVES, dimensions)) / lengths, rng.uniform(0, 2, WAVES)
    return lambda x: np.cos(x @ slopes.T + np.pi * phases).sum(-1)


FUNCTIONS: dict[str, tuple[int, Surface]] = {
    "booth": (2, _booth),
    "branin": (2, _known(Branin())),
    "hartmann6": (6, _known(Hartmann(6))),
}


@dataclass(frozen=True)
class Terrain:
    """One replication's truth. The objective has a mean of 0 and a spread of 1 over the cube.

    Attributes:
        room: By how much a point keeps the guardrail; never below 0 if there is none.
        best: The highest objective of the points that keep it.
        top: The highest of all.
    """

    objective: Surface
    guard: Surface
    room: Surface
    best: float
    top: float


@dataclass(frozen=True)
class Landscape:
    """A surface over continuous parameters, for `compare`. Regret is in percent of its height.

    That height is the gap between the best point and an average one.

    Args:
        shape: "smooth", a new random surface for each replication; or a named test function.
        dimensions: The number of parameters of a "smooth" one.
        batches: The number of batches.
        arms: In each batch; 1 gives one-arm trials, and None leaves the number to the strategy.
        noise: The standard error of a whole batch's mean, as a share of the surface's spread. An
            arm with a quarter of the batch has twice that. With 0, no error is reported.
        drift: The spread of the level that a batch adds to all of its arms.
        guardrail: Whether a second metric must stay above 95% of the status quo's, which is the
            centre. A pick that breaks this is scored as the status quo.

    Raises:
        InputError: If an option is not valid.

    Example:
        >>> from ax_rho.comparison import compare
        >>> problem, ours = Landscape("branin", batches=2), {"rho": rho_strategy(batches=2)}
        >>> bool(compare(problem, ours, 1, progress=False).runs["regret"][0] < 50)
        True
    """

    shape: Literal["smooth", "booth", "branin", "hartmann6"] = "smooth"
    _: KW_ONLY
    dimensions: int = 4
    batches: int = 4
    arms: int | None = 16
    noise: float = 0.1
    drift: float = 0.5
    guardrail: bool = False

    def __post_init__(self) -> None:
        if self.shape not in (shapes := ["smooth", *FUNCTIONS]):
            raise InputError(f"shape must be one of {shapes}, not {self.shape!r}.")
        require_count("dimensions", self.dimensions)
        require_count("batches", self.batches)
        require_count("arms", 1 if self.arms is None else self.arms)
        require_flag("guardrail", self.guardrail)
        if require_numbers("noise and drift", [self.noise, self.drift]).min() < 0:
            raise InputError("noise and drift must be 0 or more.")

    @property
    def parameters(self) -> list[str]:
        """Their names. Each runs from 0 to 1."""
        count = FUNCTIONS[self.shape][0] if self.shape in FUNCTIONS else self.dimensions
        return [f"x{number}" for number in range(count)]

    def terrain(self, rng: np.random.Generator) -> Terrain:
        """A new replication's truth."""
        count = len(self.parameters)
        survey = qmc.Sobol(count, seed=0).random(SURVEY_POINTS)

        def standard(raw: Surface) -> Surface:
            mean, sd = (values := raw(survey)).mean(), values.std()
            return lambda x: (raw(x) - mean) / sd

        shape = FUNCTIONS[self.shape][1] if self.shape in FUNCTIONS else _waves(count, rng)
        objective, other = standard(shape), standard(_waves(count, rng))

        def guard(x: np.ndarray) -> np.ndarray:
            apart = (1 - GUARD_CORRELATION**2) ** 0.5 * other(x)
            return GUARD_LEVEL + GUARD_CORRELATION * objective(x) + apart

        def highest(keeps: Surface) -> float:
            values = np.where(keeps(survey) >= 0, objective(survey), -np.inf)
            bound = {"type": "ineq", "fun": lambda x: keeps(x[None].clip(0, 1))}
            how = {"method": "SLSQP", "bounds": [(0, 1)] * count, "constraints": bound, "tol": 1e-9}
            starts = survey[np.argsort(-values)[:CLIMBS]]
            climbs = (
                minimize(lambda x: -objective(x[None].clip(0, 1))[0], s, **how) for s in starts
            )
            return max([values.max(), *(-climb.fun for climb in climbs if climb.success)])

        least = GUARD_RATIO * guard(np.full((1, count), 0.5))

        def anywhere(x: np.ndarray) -> np.ndarray:
            return np.ones(len(x))

        top, room = highest(anywhere), (lambda x: guard(x) - least) if self.guardrail else anywhere
        return Terrain(objective, guard, room, highest(room) if self.guardrail else top, top)
