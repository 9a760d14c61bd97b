"""`compare`: splits the work into chunks of replications, and runs those not yet stored."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
from ax.generation_strategy.generation_strategy import GenerationStrategy
from joblib.externals.loky import ProcessPoolExecutor
from tqdm.auto import tqdm

from ax_rho.comparison import ax_path, fast_path
from ax_rho.comparison.problems.base import Problem, require_count
from ax_rho.comparison.results import Comparison
from ax_rho.errors import InputError
from ax_rho.files import write_json

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


@dataclass(frozen=True)
class Chunk:
    """Replications that run together. Its bounds never depend on the number of workers."""

    problem: Problem
    name: str
    strategy: GenerationStrategy
    fast: bool
    seed: int
    replications: range
    file: Path | None

    def run(self) -> pd.DataFrame:
        path = fast_path if self.fast else ax_path
        try:
            return path.run(self.problem, self.strategy, self.seed, self.replications)
        except Exception as error:
            error.add_note(f"While running strategy {self.name!r} in {self.replications}.")
            raise


def compare(
    problem: Problem,
    strategies: Mapping[str, GenerationStrategy],
    replications: int | Mapping[str, int] = 100,
    *,
    seed: int = 0,
    fast: bool = True,
    workers: int | None = None,
    executor: Any = None,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool = True,
) -> Comparison:
    """Run each strategy on the same replications of `problem`, and score them alike.

    Args:
        strategies: Any Ax generation strategies, by name. They are copied, not changed.
        replications: One number, or one for each name, so that a slow strategy can run fewer.
        fast: Run this package's strategies on many replications at once, without Ax trials,
            where their settings allow. Every other strategy runs through Ax.
        workers: Processes to use; all cores by default.
        executor: A `concurrent.futures.Executor` or a Dask client, in place of those processes.
        checkpoint: A directory that keeps finished chunks. A later call reuses those whose
            problem, strategy and seed are the same.
    """
    counts = _counts(problem, strategies, replications)
    if isinstance(seed, bool) or not isinstance(seed, int) or seed < 0:
        raise InputError(f"seed must be a whole number of at least 0, not {seed!r}.")
    workers = joblib.cpu_count() if workers is None else require_count("workers", workers)
    folder = None if checkpoint is None else Path(checkpoint)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    chunks = [
        chunk
        for name, strategy in strategies.items()
        for chunk in _chunks(
            problem, name, strategy.clone_reset(), counts[name], seed, fast, folder
        )
    ]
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
    problem: Problem,
    strategies: Mapping[str, GenerationStrategy],
    replications: int | Mapping[str, int],
) -> dict[str, int]:
    if not isinstance(problem, Problem):
        raise InputError(f"problem must be a Problem, not {type(problem).__name__}.")
    if not isinstance(strategies, Mapping) or not strategies:
        raise InputError("strategies must map one or more names to generation strategies.")
    for name, strategy in strategies.items():
        if not isinstance(name, str) or not isinstance(strategy, GenerationStrategy):
            raise InputError(f"Strategy {name!r} needs a text name and an Ax GenerationStrategy.")
    if not isinstance(replications, Mapping):
        replications = dict.fromkeys(strategies, replications)
    if set(replications) != set(strategies):
        raise InputError(
            f"replications names {list(replications)}, but the strategies are {list(strategies)}."
        )
    return {name: require_count("replications", replications[name]) for name in strategies}


def _chunks(
    problem: Problem,
    name: str,
    strategy: GenerationStrategy,
    count: int,
    seed: int,
    fast: bool,
    folder: Path | None,
) -> Sequence[Chunk]:
    fast = fast and fast_path.supports(problem, strategy)
    size = fast_path.chunk_size(problem) if fast else ax_path.CHUNK_SIZE
    key = folder and joblib.hash((version("ax-rho"), problem, strategy, seed, fast))
    spans = [range(start, min(start + size, count)) for start in range(0, count, size)]
    files = [folder and folder / f"{key}-{span.start}-{span.stop}.json" for span in spans]
    return [
        Chunk(problem, name, strategy, fast, seed, span, file)
        for span, file in zip(spans, files, strict=True)
    ]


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
