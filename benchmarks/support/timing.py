"""Timing for the speed benchmarks."""

import statistics
import time
from collections.abc import Callable


def seconds(task: Callable[[], object]) -> float:
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


def median_seconds(task: Callable[[], object], repeats: int = 5) -> float:
    """After one run that is not counted."""
    task()
    return statistics.median(seconds(task) for _ in range(repeats))
