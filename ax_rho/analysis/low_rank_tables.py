"""The fitted matrix of arms by features, as tables."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from ax.core.experiment import Experiment

from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.data.evidence import evidence_of
from ax_rho.data.observations import learned_part
from ax_rho.decision.decision import require_evidence
from ax_rho.errors import InputError
from ax_rho.models.fitting import linear_belief, model_of, observations_of
from ax_rho.models.low_rank.model import LowRankModel, all_rows, rows_by_batch
from ax_rho.models.low_rank.spectrum import spectrum


@dataclass(frozen=True)
class LowRankTables:
    """An arm's edge over the average arm, for a unit x, is the sum over components of
    `singular_value * arm loading * (feature loadings @ x)`, in the objective's own units.

    Attributes:
        rank: How many components stand above the fit's own uncertainty.
        singular_values: A row for every component: `component`, `singular_value`, `share` of the
            sum of squares, and whether it is `kept`.
        arm_loadings: `arm_name`, each parameter, and `component_1`, ... for those kept.
        feature_loadings: `feature` and the same columns. Numbers are standardised, a category has
            a row for each level, and "constant" stands for the arms' own effects.
    """

    rank: int
    singular_values: pd.DataFrame
    arm_loadings: pd.DataFrame
    feature_loadings: pd.DataFrame


def low_rank_tables(experiment: Experiment) -> LowRankTables:
    """The rank, singular values and loadings of the low-rank model's fit.

    Args:
        experiment: One that is run with `real_strategy`, or with `model="low_rank"`.

    Returns:
        The tables.

    Raises:
        InputError: If the experiment has another model.
        DataRequiredError: If no outcome of the objective counts yet.

    Example:
        >>> client.set_generation_strategy(real_strategy(features=["age"]))
        >>> low_rank_tables(client.experiment).feature_loadings["feature"].tolist()
        ['constant', 'age']
    """
    snapshot = snapshot_of(experiment)
    if not isinstance(model_of(snapshot), LowRankModel):
        raise InputError("low_rank_tables needs the low-rank model, which real_strategy uses.")
    require_evidence(snapshot)
    objective, sign = snapshot.goals.objective, snapshot.goals.reporting_sign
    seen = observations_of(evidence_of(snapshot, learned_part(snapshot, objective)))
    arm_weight = all_rows(rows_by_batch(seen)).arm_weight
    found = spectrum(
        linear_belief(evidence_of(snapshot, objective)).posterior,
        arm_weight,
        snapshot.generator("rank"),
    )
    values = abs(sign) * found.singular_values.cpu().numpy()
    numbers = np.arange(1, len(values) + 1)
    names = [f"component_{number}" for number in numbers[: found.rank]]
    arms = pd.DataFrame(
        np.sign(sign) * found.arm_loadings[:, : found.rank].cpu().numpy(), columns=names
    )
    features = pd.DataFrame(found.feature_loadings[:, : found.rank].cpu().numpy(), columns=names)
    features.insert(0, "feature", snapshot.encoding.labels)
    return LowRankTables(
        rank=found.rank,
        singular_values=pd.DataFrame(
            {
                "component": numbers,
                "singular_value": values,
                "share": values**2 / (values @ values or 1),
                "kept": numbers <= found.rank,
            }
        ),
        arm_loadings=pd.concat([snapshot.arms.table.reset_index(drop=True), arms], axis=1),
        feature_loadings=features,
    )
