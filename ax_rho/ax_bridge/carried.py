"""Settings that travel on the trials, since Ax drops an experiment's properties.

`Experiment.clone_with` leaves them out, and Ax's SQL saves write a new trial without them. So a
trial carries a copy: in its `run_metadata`, or in `gen_metadata`, which a node can write.
"""

import json
import re
import secrets
import zlib
from collections.abc import Iterator
from typing import Any

from ax.api.client import Client
from ax.core.base_trial import BaseTrial
from ax.core.experiment import Experiment
from ax.core.generator_run import GeneratorRun
from ax.core.map_metric import MapMetric
from ax.core.outcome_constraint import OutcomeConstraint
from ax.utils.common.constants import Keys

from ax_rho.cache import PerExperiment, cache_of
from ax_rho.data.batches import BATCH_LABEL, FORMAT, KEY, SEED
from ax_rho.errors import InputError, NewerFormatError

SETTINGS = "ax_rho_settings"
# In place of a batch whose parts are in a table that only `BatchClient` reads.
OPEN_BATCH = "ax_rho_open"
_COPIED_EVERY_TIME = 4000  # characters; longer settings are copied only when they change
_GENERATOR_KEY = re.compile(r"\(ax-rho, seed (-?\d+)(?:, batch (\d+))?\)$")
_SEED_BITS = 32  # Ax hands the seed to NumPy's global generator, which takes no more.

_SEEN: PerExperiment[set[str]] = PerExperiment(set)


def check_format(properties: dict[str, Any]) -> None:
    version = properties.get(KEY, {}).get("format", FORMAT)
    if version > FORMAT:
        raise NewerFormatError(
            f"The experiment is stored in format {version}, and this release of ax-rho reads up "
            f"to format {FORMAT}. Upgrade ax-rho."
        )


def generator_key(node: str, report: dict[str, Any]) -> str:
    """Repeats a run's seed and batch: a load in reduced state keeps this, not `gen_metadata`."""
    batch = f", batch {report[BATCH_LABEL]}" if BATCH_LABEL in report else ""
    return f"{node} (ax-rho, seed {report[SEED]}{batch})"


def report_of(run: GeneratorRun) -> dict[str, Any]:
    """A run's metadata, or what its generator key repeats of it."""
    if report := run.gen_metadata:
        return report
    found = _GENERATOR_KEY.search(run._generator_key or "")
    values = zip((SEED, BATCH_LABEL), found.groups() if found else (), strict=False)
    return {key: int(value) for key, value in values if value is not None}


def settings_entry(experiment: Experiment, *, copy: bool = True) -> dict[str, Any]:
    """What the next trial carries: the settings' checksum, and a copy of them unless one stands."""
    own = experiment._properties.setdefault(KEY, {})
    if sums := _sums(experiment):
        own["sums"] = sums
    else:
        own.pop("sums", None)

    def measure() -> tuple[int, int]:
        text = json.dumps(own, sort_keys=True)
        return zlib.crc32(text.encode()), len(text)

    checksum, size = cache_of(experiment).get("settings checksum", dict(own), measure)
    stands = not copy or next(_entries(experiment), {}).get("crc32") == checksum
    wanted = size <= _COPIED_EVERY_TIME or not stands
    return {"crc32": checksum} | ({"copy": dict(own)} if wanted else {})


def carry_settings(experiment: Experiment) -> None:
    """Bring what the latest trial carries up to date."""
    entry = settings_entry(experiment)
    if "catalogue" in experiment._properties[KEY]:  # A clone may keep no trial, but keeps these.
        for metric in experiment.metrics.values():
            if KEY not in metric.properties:
                metric.properties = metric.properties | {KEY: "catalogue"}
    if experiment.trials and experiment._properties[KEY].keys() - {"format", "seed"}:
        latest = experiment.trials[next(reversed(experiment.trials))]
        if _entry_of(latest).get("crc32") != entry["crc32"]:
            latest.update_run_metadata({SETTINGS: entry})


def settle(client: Client) -> None:
    """Keep the client's seed and the format on its experiment, and the settings on its trials."""
    experiment, given = client._experiment, client._random_seed
    kept = experiment._properties.get(KEY, {}).get("seed")
    if given is not None and kept not in (None, given):
        raise InputError(
            f"The experiment already has the seed {kept}, and this client has {given}. Use a new "
            "client, without `random_seed`."
        )
    recover(experiment)
    own = experiment._properties.setdefault(KEY, {})
    seed = own.get("seed") if given is None else given
    if seed is None:
        runs = (run for trial in experiment.trials.values() for run in trial.generator_runs)
        used = (report[SEED] for report in map(report_of, runs) if SEED in report)
        seed = next(used, secrets.randbits(_SEED_BITS))
    client._random_seed = seed
    own.update(seed=seed, format=FORMAT)
    carry_settings(experiment)


def recover(experiment: Experiment) -> None:
    """On first meeting an experiment, put back what Ax's storage or `clone_with` took from it."""
    if seen := _SEEN(experiment):
        return
    check_format(experiment._properties)
    for trial in experiment.trials.values():
        if OPEN_BATCH in trial.run_metadata:
            raise InputError(
                f"Trial {trial.index} is a running batch of many parts, which Ax's own loader "
                "does not read. Use BatchClient.load_from_database."
            )
    own = experiment._properties.get(KEY, {})
    if "strategy" not in own and (entries := list(_entries(experiment))):
        copies = (e["copy"] for e in entries if e["crc32"] == entries[0]["crc32"] and "copy" in e)
        if (copy := next(copies, None)) is None:
            raise InputError(
                "Ax has dropped this experiment's ax-rho settings, and the trial that carried "
                "them too. Clone it with properties_to_keep=['ax_rho']."
            )
        own = experiment._properties[KEY] = copy | own
    elif not own and any(KEY in metric.properties for metric in experiment.metrics.values()):
        raise InputError(
            "Ax has dropped this experiment's table of arms. Clone it with "
            "properties_to_keep=['ax_rho']."
        )
    if own.get("format") == 1:  # That release's `run_trials` froze the arms and the goals.
        experiment._properties.pop(Keys.IMMUTABLE_SEARCH_SPACE_AND_OPT_CONF.value, None)
    for expression in own.get("sums", ()):
        _restore_sum(experiment, expression)
    seen.add("recovered")


def _entry_of(trial: BaseTrial) -> dict[str, Any]:
    planned = (report_of(run).get(SETTINGS) for run in trial.generator_runs)
    return trial.run_metadata.get(SETTINGS) or next(filter(None, planned), {})


def _entries(experiment: Experiment) -> Iterator[dict[str, Any]]:
    """What the trials carry, the latest first."""
    return filter(None, map(_entry_of, reversed(experiment.trials.values())))


def _sums(experiment: Experiment) -> list[str]:
    config = experiment.optimization_config
    constraints = config.outcome_constraints if config else []
    return [each.expression for each in constraints if len(each.metric_names) > 1]


def _restore_sum(experiment: Experiment, expression: str) -> None:
    """Ax's encoders turn "a + 2*b <= 1" into "a <= 1"."""
    config = experiment.optimization_config
    if config is None or expression in _sums(experiment):
        return
    names = OutcomeConstraint(expression, metric_name_to_signature={}).metric_names
    whole = OutcomeConstraint(expression, metric_name_to_signature={n: n for n in names})
    constraints = list(config.outcome_constraints)
    for position, cut in enumerate(constraints):
        if (cut.metric_names, cut.op, cut.bound) == (names[:1], whole.op, whole.bound):
            for name in names:
                if name not in experiment.metrics:
                    experiment.add_metric(MapMetric(name))
            constraints[position] = whole
            config.outcome_constraints = constraints  # type: ignore[misc]
            return
