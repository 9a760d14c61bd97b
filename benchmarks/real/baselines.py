"""The four rivals of the REAL-Bandit slides, run in batches. Each arm is learned on its own.

    python -m benchmarks real.baselines [NAME ...] [--setting 'rank 10']

prints the tuning grid, on a seed that no reported figure uses. The rivals are told the noise,
the size of the coefficients and that there is no intercept; `real_strategy` is told nothing.
"""

import argparse
import itertools
import math
import warnings
from abc import ABC, abstractmethod

import numpy as np
import torch
from scipy.linalg import cho_factor, cho_solve
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import lasso_path

from ax_rho.comparison.problems.low_rank import LowRank
from ax_rho.comparison.problems.problem import Problem

SETTINGS = {
    "slides": LowRank(),
    "rank 1": LowRank(rank=1),
    "rank 10": LowRank(rank=10),
    "50 arms": LowRank(n_arms=50),
    "1,000 arms": LowRank(n_arms=1000),
    "full rank": LowRank(rank=None),
}
TUNING_SEED = 1000
REFIT_GROWTH = 1.05  # An arm's lasso or least squares is refitted once its rows grow this much.


class Player(ABC):
    @abstractmethod
    def choose(self, features: np.ndarray) -> np.ndarray:
        """An arm index for each row of (n_units, n_features)."""

    @abstractmethod
    def update(self, features: np.ndarray, arms: np.ndarray, outcomes: np.ndarray) -> None:
        """Learn from the batch last chosen."""


class _Ridge(Player):
    """Bayesian ridge regression for each arm, under the study's own prior and noise."""

    def __init__(self, problem: LowRank, rng: np.random.Generator, width: float) -> None:
        self.rng, self.width, self.prior = rng, width, problem.prior
        n_arms, n_features = len(problem.arms), len(problem.features)
        self.mean = torch.zeros(n_arms, n_features)
        self.covariance = (self.prior.arm_slopes * torch.eye(n_features)).repeat(n_arms, 1, 1)
        self.log_determinant = torch.zeros(n_arms)  # of the precision, over the prior's

    @abstractmethod
    def bonus(self, n_units: int) -> np.ndarray:
        """Standard deviations added to each arm's estimate."""

    def choose(self, features: np.ndarray) -> np.ndarray:
        rows = torch.from_numpy(features).float()
        sd = torch.stack([((rows @ arm) * rows).sum(1) for arm in self.covariance], 1)
        sd = sd.clamp_min(0).sqrt().numpy()
        scores = (rows @ self.mean.T).numpy() + self.width * self.bonus(len(rows)) * sd
        return (scores + 1e-4 * self.rng.random(scores.shape)).argmax(1)  # Ties fall at random.

    def update(self, features: np.ndarray, arms: np.ndarray, outcomes: np.ndarray) -> None:
        scale = self.prior.noise_variance**-0.5
        for arm in np.unique(arms):
            rows, seen = (
                torch.from_numpy(a[arms == arm] * scale).float() for a in (features, outcomes)
            )
            cross = rows @ self.covariance[arm]
            root = torch.linalg.cholesky(cross @ rows.T + torch.eye(len(rows)))
            joint = torch.column_stack([cross, seen - rows @ self.mean[arm]])
            joint = torch.linalg.solve_triangular(root, joint, upper=False)
            self.mean[arm] += joint[:, -1] @ joint[:, :-1]
            self.covariance[arm].addmm_(joint[:, :-1].T, joint[:, :-1], alpha=-1)
            self.log_determinant[arm] += 2 * root.diagonal().log().sum()


class Thompson(_Ridge):
    """Agrawal and Goyal (2013), with a fresh draw for each unit; `width` is their v."""

    def bonus(self, n_units: int) -> np.ndarray:
        return self.rng.standard_normal((n_units, len(self.mean)))


class Oful(_Ridge):
    """Abbasi-Yadkori, Pal and Szepesvari (2011), with their radius multiplied by `width`."""

    def bonus(self, n_units: int) -> np.ndarray:
        n_arms, n_features = self.mean.shape
        confidence = 2 * math.log(n_arms / 0.05)
        return np.sqrt(self.log_determinant.numpy() + confidence) + math.sqrt(n_features)


class _Regressions:
    """One regression for each arm, from its sufficient statistics."""

    def __init__(self, n_arms: int, n_features: int) -> None:
        self.gram = np.zeros((n_arms, n_features, n_features))
        self.moment, self.coefficients = np.zeros((2, n_arms, n_features))
        self.square, self.count, self.fitted = np.zeros((3, n_arms))

    def add(self, features: np.ndarray, arms: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        """The arms that are due for a refit."""
        for arm in np.unique(arms):
            rows, seen = features[arms == arm], outcomes[arms == arm]
            self.gram[arm] += rows.T @ rows
            self.moment[arm] += seen @ rows
            self.square[arm] += seen @ seen
            self.count[arm] += len(rows)
        due = np.flatnonzero(self.count > REFIT_GROWTH * self.fitted)
        self.fitted[due] = self.count[due]
        return due


class _ForcedSampling(Player):
    """Forced pulls at doubling intervals; the forced estimate screens, the full one chooses."""

    def __init__(self, problem: LowRank, rng: np.random.Generator, q: int, gap: float) -> None:
        self.rng, self.q, self.gap = rng, q, gap
        self.n_arms, self.n_features = len(problem.arms), len(problem.features)
        self.forced = _Regressions(self.n_arms, self.n_features)
        self.overall = _Regressions(self.n_arms, self.n_features)
        self.step = 0

    @abstractmethod
    def fit(self, data: _Regressions, arm: int) -> np.ndarray:
        """One arm's coefficients."""

    def _schedule(self, n_units: int) -> tuple[np.ndarray, np.ndarray]:
        """Which units are forced, and to which arm: rounds 1, 2, 4, ... of q pulls an arm."""
        earlier, place = np.divmod(self.step + np.arange(n_units), self.n_arms * self.q)
        return earlier & (earlier + 1) == 0, place // self.q

    def choose(self, features: np.ndarray) -> np.ndarray:
        screen = features @ self.forced.coefficients.T
        scores = features @ self.overall.coefficients.T + 1e-9 * self.rng.random(screen.shape)
        scores[screen < screen.max(1, keepdims=True) - self.gap / 2] = -np.inf
        return np.where(*self._schedule(len(features)), scores.argmax(1))

    def update(self, features: np.ndarray, arms: np.ndarray, outcomes: np.ndarray) -> None:
        is_forced, _ = self._schedule(len(arms))
        self.step += len(arms)
        for data, rows in ((self.forced, is_forced), (self.overall, slice(None))):
            for arm in data.add(features[rows], arms[rows], outcomes[rows]):
                data.coefficients[arm] = self.fit(data, arm)


class OlsBandit(_ForcedSampling):
    """Goldenshluger and Zeevi (2013), on Bastani and Bayati's schedule for many arms."""

    def fit(self, data: _Regressions, arm: int) -> np.ndarray:
        # The tiny ridge gives the least-norm solution while rows are fewer than features.
        gram = data.gram[arm] + 1e-6 * np.eye(self.n_features)
        return cho_solve(cho_factor(gram), data.moment[arm])


class LassoBandit(_ForcedSampling):
    """Bastani and Bayati (2020). `penalty` is both their lambda_1 and their lambda_2,0."""

    def __init__(
        self, problem: LowRank, rng: np.random.Generator, q: int, gap: float, penalty: float
    ) -> None:
        super().__init__(problem, rng, q, gap)
        self.penalty = penalty

    def fit(self, data: _Regressions, arm: int) -> np.ndarray:
        penalty = self.penalty
        if data is self.overall:
            penalty *= math.sqrt(math.log(self.step * self.n_features) / self.step)
        # Given the Gram matrix, the solver reads only the row count and the outcomes' norm.
        n_rows = int(data.count[arm])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            _, path, _ = lasso_path(
                np.zeros((n_rows, self.n_features), order="F"),
                np.full(n_rows, math.sqrt(data.square[arm] / n_rows)),
                alphas=[penalty / 2],  # Their loss lacks scikit-learn's factor of one half.
                precompute=data.gram[arm],
                Xy=data.moment[arm],
                coef_init=data.coefficients[arm].copy(),
                check_input=False,
                tol=1e-3,
                max_iter=100,
            )
        return path[:, 0]


GRIDS = {
    "OLS-Bandit": (OlsBandit, {"q": [1], "gap": [5.0, 20.0, math.inf]}),
    "Lasso-Bandit": (LassoBandit, {"q": [1], "gap": [20.0, math.inf], "penalty": [0.3, 1.0, 5.0]}),
    "OFUL": (Oful, {"width": [0.001, 0.01, 0.03]}),
    "Thompson": (Thompson, {"width": [0.03, 0.1, 0.3, 0.4, 0.55]}),
}
TUNED = {
    "OLS-Bandit": {"q": 1, "gap": 20.0},
    "Lasso-Bandit": {"q": 1, "gap": math.inf, "penalty": 1.0},
    "OFUL": {"width": 0.001},
    "Thompson": {"width": 0.03},
}
# Thompson sampling is tuned again for each setting; these differ from the slides' study.
THOMPSON_WIDTH = {"rank 10": 0.3, "50 arms": 0.1, "full rank": 0.4}


def tuned_settings(name: str, setting: str) -> dict[str, float]:
    if name == "Thompson" and setting in THOMPSON_WIDTH:
        return {"width": THOMPSON_WIDTH[setting]}
    return TUNED[name]


def play(problem: Problem, player: Player, seed: int) -> np.ndarray:
    """Cumulative regret after each batch. A seed gives every player the same units and luck."""
    world = problem.world(np.random.default_rng(seed))
    regret = []
    for _ in range(problem.batches):
        units = world.next_batch()
        features = np.column_stack(list(units.features.values()))
        arms = player.choose(features)
        player.update(features, arms, world.observe(arms))
        regret.append((units.means.max(1) - units.means[np.arange(len(arms)), arms]).sum())
    return np.cumsum(regret)


def regret_curve(problem: LowRank, name: str, seed: int, **settings: float) -> np.ndarray:
    """A rival's cumulative regret, under `settings` or else those tuned on the slides' study."""
    rng = np.random.default_rng([seed, 1])
    return play(problem, GRIDS[name][0](problem, rng, **(settings or TUNED[name])), seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(GRIDS))
    parser.add_argument("--setting", choices=SETTINGS, default="slides")
    arguments = parser.parse_args()
    problem = SETTINGS[arguments.setting]
    for name in arguments.names:
        grid = GRIDS[name][1]
        for values in itertools.product(*grid.values()):
            settings = dict(zip(grid, values, strict=True))
            regret = regret_curve(problem, name, TUNING_SEED, **settings)[-1]
            print(f"{name} {settings}: {regret:,.0f}", flush=True)


if __name__ == "__main__":
    main()
