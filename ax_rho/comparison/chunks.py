"""`compare`: splits the work into chunks of replications, and runs those not yet stored."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import as_completed
from dataclasses import dataclass, replace
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from pickle import PicklingError
from typing import Any

import joblib
import pandas as pd
import torch
from ax.generation_strategy.generation_strategy import GenerationStrategy
from joblib.externals.loky import ProcessPoolExecutor
from tqdm.auto import tqdm

from ax_rho.ax_bridge.node import BatchNode
from ax_rho.comparison import fast_path, landscape_path, replication
from ax_rho.comparison.problems.landscape import Landscape
from ax_rho.comparison.problems.problem import Problem, require_count, require_flag, require_problem
from ax_rho.comparison.replication import Strategy
from ax_rho.comparison.results import Comparison
from ax_rho.comparison.rivals import Rival
from ax_rho.errors import InputError
from ax_rho.extension import REGISTERED, register
from ax_rho.files import write_json

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


@dataclass(frozen=True)
class Chunk:
    """Replications that run together. Its bounds never depend on the number of workers."""

    problem: Problem | Landscape
    name: str
    strategy: Strategy
    fast: bool
    seed: int
    device: str | None
    power: bool
    registered: dict[str, type]  # users' models and allocators, which a new process has not met
    replications: range = range(0)
    file: Path | None = None

    def run(self) -> pd.DataFrame:
        for name in self.registered.keys() - REGISTERED.keys():
            register(name)(self.registered[name])
        task = self.problem, self.strategy, self.seed, self.replications
        path: Any = fast_path if self.fast else replication
        path = landscape_path if isinstance(self.problem, Landscape) else path
        try:
            return path.run(*task, device=self.device, power=self.power)
        except Exception as error:
            error.add_note(f"While running strategy {self.name!r} in {self.replications}.")
            raise

    def split(self, count: int, folder: Path | None) -> list[Chunk]:
        """The chunks that together run `count` replications."""
        size = replication.CHUNK_SIZE
        if self.fast and isinstance(self.strategy, GenerationStrategy):
            assert isinstance(self.problem, Problem)
            size = fast_path.chunk_size(self.problem, self.strategy)
        spans = [range(start, min(start + size, count)) for start in range(0, count, size)]
        if folder is None:
            return [replace(self, replications=span) for span in spans]
        work = self.problem, self.strategy, self.seed, self.fast, self.power
        try:
            key = joblib.hash((version("ax-rho"), *work))
        except PicklingError as error:
            raise InputError(
                f"A checkpoint cannot tell whether {self.name!r} or the problem has changed. "
                "Define their classes and functions at the top level of a module."
            ) from error
        return [
            replace(self, replications=span, file=folder / f"{key}-{span.start}-{span.stop}.json")
            for span in spans
        ]


def compare(
    problem: Problem | Landscape,
    strategies: Mapping[str, Strategy],
    replications: int | Mapping[str, int] = 100,
    *,
    seed: int = 0,
    power: bool = False,
    fast: bool = True,
    device: str | None = None,
    workers: int | None = None,
    executor: Any = None,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool = True,
) -> Comparison:
    """Run each strategy on the same replications of `problem`, and score them alike.

    Args:
        problem: The experiment to simulate; see `ax_rho.comparison.problems`.
        strategies: By name, any Ax generation strategy or `Rival`. They are copied, not changed.
        replications: One number, or one for each name, so that a slow strategy can run fewer.
        seed: Fixes every result but `seconds`, whatever the number of workers.
        power: Also score whether each run's results show a lift over the problem's status quo.
        fast: Run this package's strategies on many replications at once, without Ax trials,
            where their options allow. The plans are the same.
        device: The torch device on which this package's strategies fit and plan, such as "cuda".
            By default each keeps its own.
        workers: Processes to use. By default one for each core, or just one with a GPU.
        executor: A `concurrent.futures.Executor` or a Dask client, in place of those processes.
        checkpoint: A directory that keeps finished chunks. A later call reuses those whose
            problem, strategy and seed are the same.
        progress: Whether to show a progress bar.

    Returns:
        Every run's scores, with their means, standard errors and plots.

    Raises:
        InputError: If an option is not valid, or a strategy does not fit the problem.

    Example:
        >>> from ax_rho.comparison import EvenSplit, problems
        >>> problem = problems.FixedArms([0.1, 0.1, 0.5], batches=2, batch_size=300)
        >>> strategies = {"rho": rho_strategy(batches=2), "plain": EvenSplit()}
        >>> result = compare(problem, strategies, 4, workers=1, progress=False)
        >>> result.runs.groupby("strategy")["own_right_pick"].mean().to_dict()
        {'plain': 1.0, 'rho': 1.0}
    """
    counts = _counts(strategies, replications)
    if isinstance(problem, Landscape):
        landscape_path.require_fitting(strategies, power)
    else:
        require_problem(problem)
    seed = require_count("seed", seed, least=0)
    for name, flag in (("power", power), ("fast", fast), ("progress", progress)):
        require_flag(name, flag)
    if power and isinstance(problem, Problem) and problem.status_quo is None:
        raise InputError("power needs a status quo; call the problem's with_status_quo.")
    if power and any(isinstance(strategy, Rival) for strategy in strategies.values()):
        raise InputError("power is read from a client, which a Rival lacks; use uniform_strategy.")
    device, folder = _device(device), _folder(checkpoint)
    if workers is None:
        workers = joblib.cpu_count() if device in (None, "cpu") else 1
    require_count("workers", workers)
    if not (executor is None or hasattr(executor, "submit")):
        raise InputError(f"executor must be an Executor or a Dask client, not {executor!r}.")
    chunks = []
    for name, given in strategies.items():
        strategy = _on_device(given, device)
        quick = (
            fast
            and isinstance(problem, Problem)
            and not isinstance(strategy, Rival)
            and fast_path.supports(problem, strategy, power)
        )
        whole = Chunk(problem, name, strategy, quick, seed, device, power, dict(REGISTERED))
        chunks += whole.split(counts[name], folder)
    done = {i: _read(c.file) for i, c in enumerate(chunks) if c.file and c.file.exists()}
    waiting = {i: chunk for i, chunk in enumerate(chunks) if i not in done}
    stored = sum(map(len, done.values()))
    with tqdm(total=sum(counts.values()), initial=stored, unit="run", disable=not progress) as bar:
        for index, runs in _execute(waiting, workers, executor):
            done[index] = runs
            if (file := chunks[index].file) is not None:
                write_json(runs.to_dict("list"), file)
            bar.update(len(runs))
    named = [done[i].assign(strategy=chunk.name) for i, chunk in enumerate(chunks)]
    return Comparison(pd.concat(named).set_index("strategy").reset_index().rename(columns=str))


def _counts(
    strategies: Mapping[str, Strategy], replications: int | Mapping[str, int]
) -> dict[str, int]:
    if not isinstance(strategies, Mapping) or not strategies:
        raise InputError("strategies must map one or more names to generation strategies.")
    for name, strategy in strategies.items():
        if not isinstance(name, str) or not isinstance(strategy, Strategy):
            raise InputError(
                f"Strategy {name!r} needs a text name and an Ax GenerationStrategy or a Rival."
            )
    if not isinstance(replications, Mapping):
        replications = dict.fromkeys(strategies, replications)
    if set(replications) != set(strategies):
        raise InputError(
            f"replications names {list(replications)}, but the strategies are {list(strategies)}."
        )
    return {name: require_count("replications", replications[name]) for name in strategies}


def _device(device: str | None) -> str | None:
    if device is None:
        return None
    try:
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise InputError(f"device {device!r} cannot be used: {error}") from error
    return str(device)


def _on_device(strategy: Strategy, device: str | None) -> Strategy:
    if isinstance(strategy, Rival):
        return strategy
    strategy = strategy.clone_reset()
    for node in strategy.nodes_by_name.values():
        if device is not None and isinstance(node, BatchNode):
            node.strategy = node.stored_text(replace(node.settings, device=device), node.allocator)
    return strategy


def _folder(checkpoint: str | PathLike[str] | None) -> Path | None:
    if checkpoint is None:
        return None
    try:
        Path(checkpoint).mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError) as error:
        raise InputError(f"checkpoint must name a directory, not {checkpoint!r}.") from error
    return Path(checkpoint)


def _read(file: Path) -> pd.DataFrame:
    try:
        return pd.DataFrame(json.loads(file.read_bytes()))
    except (ValueError, OSError) as error:
        raise InputError(f"Checkpoint {file} cannot be read; delete it to run it again.") from error


def _execute(
    chunks: dict[int, Chunk], workers: int, executor: Any
) -> Iterator[tuple[int, pd.DataFrame]]:
    if executor is not None:
        # A Dask client's own futures are not those of concurrent.futures; its executor's are.
        pool = executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor
        futures = {pool.submit(Chunk.run, chunk): index for index, chunk in chunks.items()}
        try:
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            for future in futures:
                future.cancel()
    elif min(workers, len(chunks)) > 1:
        # Unlike the standard pool, this one works from a script with no __main__ guard.
        pool = ProcessPoolExecutor(min(workers, len(chunks)), env=ONE_THREAD)
        try:
            yield from _execute(chunks, workers, pool)
        finally:
            pool.shutdown(kill_workers=True)
    else:
        yield from ((index, chunk.run()) for index, chunk in chunks.items())
