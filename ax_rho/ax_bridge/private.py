"""What we need of Ax that it has no public name for. Check each of these when Ax is upgraded."""

from collections.abc import Sequence

from ax.api.client import Client
from ax.core.data import Data
from ax.core.experiment import Experiment
from ax.core.generator_run import GeneratorRun
from ax.generation_strategy.generation_strategy import GenerationStrategy

from ax_rho.experiment.batches import KEY
from ax_rho.experiment.search_space import Parameters
from ax_rho.experiment.snapshot import PastPlan, Properties, Snapshot


def snapshot_of(
    experiment: Experiment,
    strategy: str | None = None,
    *,
    data: Data | None = None,
    extra_arms: Sequence[Parameters] = (),
) -> Snapshot:
    """The experiment as it is now.

    Args:
        strategy: A node's stored text; by default that of the node last used.
        data: Per-arm data to use in place of the experiment's, for trials without unit rows.
        extra_arms: Points to model besides the experiment's arms.
    """
    plans = [
        PastPlan(trial, run._generation_node_name, run.gen_metadata or {})
        for _, trial in sorted(experiment.trials.items())
        for run in trial.generator_runs
    ]
    properties = stored_properties(experiment)
    return Snapshot.take(
        experiment, properties, plans, strategy=strategy, data=data, extra_arms=extra_arms
    )


def stored_properties(experiment: Experiment) -> Properties:
    """What ax-rho keeps on the experiment, to read."""
    return experiment._properties.get(KEY, {})


def own_properties(experiment: Experiment) -> Properties:
    """What ax-rho keeps on the experiment, to change."""
    return experiment._properties.setdefault(KEY, {})


def experiment_of(holder: Client | GenerationStrategy) -> Experiment | None:
    return holder._maybe_experiment if isinstance(holder, Client) else holder._experiment


def strategy_of(client: Client) -> GenerationStrategy | None:
    return client._maybe_generation_strategy


def add_generator_run(strategy: GenerationStrategy, run: GeneratorRun) -> None:
    """Note a run that the current node made outside `gen`, which cannot carry units."""
    strategy._generator_runs.append(run)
