"""Large batches log, in a short form, exactly the probabilities that were drawn from."""

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

from ax_rho import BatchClient, Share, real_strategy, rho_strategy, top_two_strategy
from ax_rho.batch import in_blocks, plan
from ax_rho.batch.assign import Draw
from integration_tests.helpers import by_arm, new_client, people, probabilities, run

ARMS, SIZE = [f"a{i}" for i in range(40)], 7000
COSTS = pd.DataFrame({"arm": ARMS, "cost": np.arange(40) % 4})


@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("in_parquet", [False, True])
def test_the_log_is_short_exact_and_within_limits(limited, in_parquet, tmp_path, monkeypatch):
    limits = {"arms": COSTS, "constraints": ["cost <= 1"], "shares": [Share("a9", least=0.1)]}
    options = {"features": ["age"], "control_share": 0.15, "eligible": {"a1": "x"}, "floor": 0.04}
    strategy = top_two_strategy(**options, **(limits if limited else {}))
    client = new_client(strategy, ARMS, status_quo="a0")
    run(client, 1, 1000, y=by_arm(a3=1, a7=1))
    drawn_from, arms = [], Draw.arms

    def noted(self, table, *rest):
        drawn_from.append(table.clone() if limited else table.table())
        return arms(self, table, *rest)

    monkeypatch.setattr(Draw, "arms", noted)
    batch = client.get_next_batch(units := people(1, SIZE))
    stored = client.experiment.trials[1].run_metadata["ax_rho"]["pieces"][0]["probabilities"]
    assert stored["size"] == SIZE * len(ARMS) * (4 if limited else 2)
    if in_parquet:
        client.store_rows_in(tmp_path / "rows")
    client.save_to_json_file(tmp_path / "run.json")
    client = BatchClient.load_from_json_file(tmp_path / "run.json")

    logged = probabilities(client, 1)
    assert torch.equal(torch.tensor(logged.to_numpy()), *drawn_from)
    assert_frame_equal(client.get_assignments(1), batch, check_exact=True)
    assert ((logged["a1"] > 0) == units["x"].to_numpy()).all()
    np.testing.assert_allclose(logged["a0"], 0.15, rtol=1e-12)
    again = client.get_policy().probabilities(units).to_numpy()
    assert np.isclose(again, logged, rtol=0, atol=1e-7).mean() > 0.999
    if limited:
        assert logged["a9"].mean() > 0.1 - 1e-8
        assert batch.merge(COSTS)["cost"].mean() <= 1


@pytest.mark.parametrize("strategy", [rho_strategy, top_two_strategy, real_strategy])
@pytest.mark.parametrize(
    "options", [{}, {"eligible": {"a1": "x"}, "control_share": 0.15}, {"cluster": "home"}]
)
def test_a_batch_in_blocks_is_the_batch_at_once(strategy, options, monkeypatch):
    def second_batch():
        client = new_client(strategy(batches=3, features=["age"], **options), ARMS, status_quo="a0")
        for number, size in enumerate([1000, 2 * SIZE]):
            units = people(number, size).assign(home=lambda table: table["unit_id"] // 2)
            batch = client.get_next_batch(units)
            gain = (batch["arm"] == "a3") + np.sin(np.arange(size))
            client.attach_outcomes(batch[["unit_id"]].assign(y=gain))
        shares = list(client.experiment.trials[1].arm_weights.values())
        return batch, probabilities(client, 1), shares

    monkeypatch.setattr(in_blocks, "block_rows", lambda device, width: 3000)
    batch, logged, shares = second_batch()
    monkeypatch.setattr(plan, "goes_in_blocks", lambda terms: False)
    whole_batch, whole_logged, whole_shares = second_batch()
    assert (batch["arm"] == whole_batch["arm"]).mean() > 0.999
    np.testing.assert_allclose(logged, whole_logged, rtol=2e-3)
    np.testing.assert_allclose(shares, whole_shares, rtol=1e-5)
    own = logged.to_numpy()[np.arange(len(batch)), logged.columns.get_indexer(batch["arm"])]
    assert (batch["propensity"] == own).all()
