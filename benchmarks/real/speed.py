"""The slides' study through `BatchClient`, timed beside bayesianbandits, and at a larger size.

python -m benchmarks real.speed            # the ratio to the peer, and peak memory
python -m benchmarks real.speed --large    # 1,000 arms, 500 features, 400,000 units
"""

import argparse
import resource
import time

import numpy as np
from bayesianbandits import Arm, ContextualAgent, NormalRegressor, ThompsonSampling

from ax_rho.comparison.problems.low_rank import LowRank
from benchmarks.real.baselines import Player, play
from benchmarks.real.client import ClientPlayer


class PeerPlayer(Player):
    """The package's per-arm Thompson sampling, under the study's own prior and noise."""

    def __init__(self, problem: LowRank) -> None:
        alpha, beta = 1 / problem.prior.arm_slopes, 1 / problem.prior.noise_variance
        arms = [
            Arm(index, learner=NormalRegressor(alpha=alpha, beta=beta))
            for index in range(len(problem.arms))
        ]
        self.agent = ContextualAgent(arms, ThompsonSampling(), random_seed=0)

    def choose(self, features: np.ndarray) -> np.ndarray:
        return np.array(self.agent.pull(features))

    def update(self, features: np.ndarray, arms: np.ndarray, outcomes: np.ndarray) -> None:
        for arm in np.unique(arms):
            self.agent.select_for_update(int(arm))
            self.agent.update(features[arms == arm], outcomes[arms == arm])


def timed(name: str, problem: LowRank, player: Player) -> tuple[float, float]:
    """Seconds, and the process's peak memory so far in GB."""
    start, cpu_start = time.perf_counter(), time.process_time()
    regret = play(problem, player, seed=0)[-1]
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{name}: {seconds:.1f} s ({cpu:.1f} s of CPU), {memory:.2f} GB, regret {regret:,.0f}")
    return seconds, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true")
    study = LowRank()
    seconds, memory = timed("REAL", study, ClientPlayer(study, 0))
    if not parser.parse_args().large:
        peer_seconds, _ = timed("bayesianbandits", study, PeerPlayer(study))
        print(f"REAL is {peer_seconds / seconds:.2f} times as fast (target: 2)")
        return
    large = LowRank(n_arms=1000, n_features=500, batch_size=2000)
    large_seconds, large_memory = timed("REAL, large", large, ClientPlayer(large, 0))
    print(
        f"Units x features grew {10 * 500 / 201:.0f} times, time {large_seconds / seconds:.0f} "
        f"times and memory {large_memory / memory:.0f} times"
    )


if __name__ == "__main__":
    main()
