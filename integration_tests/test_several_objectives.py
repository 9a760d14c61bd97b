"""Ax's multi-objective configs, from the plan to the frontier, the weights and the report."""

from dataclasses import dataclass

import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from ax.api.client import Client
from ax.api.configs import StorageConfig
from ax.core.analysis_card import ErrorAnalysisCard
from ax.core.data import Data
from ax.exceptions.core import DataRequiredError, UnsupportedError
from pandas.testing import assert_frame_equal

import ax_rho
from ax_rho import BatchClient, InputError, real_strategy, rho_strategy, top_two_strategy
from ax_rho.allocators.interface import SoftmaxPolicy
from ax_rho.comparison import EvenSplit, ax_rivals, compare, problems, replicate
from ax_rho.comparison.hypervolume import hypervolume_loss
from integration_tests.helpers import by_arm, choice, leaves, new_client, people, run

STRATEGIES = pytest.mark.parametrize("strategy", [rho_strategy, top_two_strategy, real_strategy])
# B and D end the frontier, and C is a dent in it. E is beaten by C, and F is past the threshold.
MARGIN = dict(A=0, B=4, C=2, D=1, E=1, F=6)
CHURN = dict(A=4, B=4, C=3, D=0, E=4, F=8)
SEVERAL = dict(objective="margin, -churn", constraints=["churn <= 1.5 * baseline"], status_quo="A")


def finished(strategy, batches=3, **setup):
    client = new_client(strategy, MARGIN, **SEVERAL | setup)
    run(client, batches, 600, margin=by_arm(**MARGIN), churn=by_arm(**CHURN))
    return client


def frontier(client):
    return "".join(arm["arm"] for arm, *_ in client.get_pareto_frontier())


def picks(client, **weights):
    return client.recommend(people(9), weights=weights)["arm"].astype(str)


@pytest.fixture(scope="module")
def personal():
    """B earns 1 from everyone, and makes only those with x = 1 churn, by 2."""
    strategy = rho_strategy(batches=3, features=["x"])
    client = new_client(strategy, "AB", objective="margin, -churn", status_quo="A")

    def churn(rows, rng):
        return (rows["arm"] == "B") * (0.1 + 1.9 * rows["x"]) + rng.normal(size=len(rows))

    run(client, 3, 2000, margin=by_arm(B=1), churn=churn)
    return client


@STRATEGIES
def test_the_frontier_and_each_weighting_keep_to_the_thresholds(strategy):
    client = finished(strategy(batches=3))
    assert frontier(client) == "BCD"
    assert set(picks(client, margin=1, churn=2)) == {"D"}
    # Margin alone would give F to all. The threshold on churn holds it to a part of a mix.
    for_margin = picks(client, margin=1)
    assert for_margin.map(MARGIN).mean() > MARGIN["C"] and for_margin.map(CHURN).mean() <= 6


@STRATEGIES
def test_per_arm_means_give_the_same_frontier(strategy):
    client, rng = (
        new_client(plan := strategy(batches=3), MARGIN, **SEVERAL),
        np.random.default_rng(0),
    )
    for _ in range(3):
        trial = client.experiment.new_batch_trial(generator_runs=plan.gen(client.experiment)[0])
        trial.mark_running(no_runner_required=True)
        rows = [
            dict(arm_name=arm.name, metric_name=name, metric_signature=name, n=n, sem=n**-0.5)
            | {"mean": rng.normal(means[arm.parameters["arm"]], n**-0.5)}
            for arm, share in trial.normalized_arm_weights().items()
            for name, means in [("margin", MARGIN), ("churn", CHURN)]
            if (n := round(600 * share))
        ]
        client.experiment.attach_data(Data(df=pd.DataFrame(rows).assign(trial_index=trial.index)))
        trial.mark_completed()
    assert frontier(client) == "BCD"


def test_axs_own_client_runs_one_arm_trials_to_its_frontier():
    client = Client(random_seed=0)
    client.configure_experiment(parameters=[choice("arm", list(MARGIN))])
    client.configure_optimization("margin, -churn", ["churn <= 6", "margin >= 0.5"])
    client.set_generation_strategy(rho_strategy(batches=3))
    for _ in range(3):
        for index, arm in client.get_next_trials(max_trials=6).items():
            means = {"margin": MARGIN[arm["arm"]], "churn": CHURN[arm["arm"]]}
            client.complete_trial(index, {name: (float(m), 0.1) for name, m in means.items()})
    assert set(frontier(client)) == set("BCD")


@pytest.mark.parametrize("strategy", [rho_strategy, top_two_strategy])
def test_plans_leave_beaten_arms_for_the_close_calls(strategy):
    client = new_client(strategy(batches=3), "ABCDEF", objective="y, z")
    y, z = by_arm(A=1, B=1, C=0.2, D=0.2, E=-1, F=-1), by_arm(A=0.2, B=0.2, C=1, D=1, E=-1, F=-1)
    shares = run(client, 2, 600, y=y, z=z)["arm"][600:].value_counts(normalize=True)
    assert shares[["E", "F"]].sum() < 0.05
    assert min(shares[["A", "B"]].sum(), shares[["C", "D"]].sum()) > 0.25


@ax_rho.register("tests.GreedyOnAverage")
@dataclass(frozen=True)
class Greedy:
    def plan(self, batch, generator):
        if not batch.informed:
            return batch.even_plan()
        mean = batch.belief.posterior.mean[:, :1, None]
        return ax_rho.Plan(SoftmaxPolicy(100 * mean / mean.std()))


def test_a_users_allocator_is_given_weightings_that_span_the_frontier():
    log = finished(ax_rho.make_strategy(Greedy(), batches=5), 5).get_log().query("trial_index > 0")
    assert set(log.groupby("trial_index")["arm"].agg(lambda arms: arms.mode()[0])) == {"D", "F"}


@STRATEGIES
def test_a_reloaded_run_goes_on_as_it_would_have(strategy, tmp_path):
    client = finished(strategy(batches=4, features=["x"]), 2, name="e")
    client.save_to_json_file(path := tmp_path / "e.json")
    BatchClient.load_from_json_file(path, store := StorageConfig(url=f"sqlite:///{tmp_path}/e.db"))
    copies = BatchClient.load_from_json_file(path), BatchClient.load_from_database("e", store)
    expected = client.get_pareto_frontier(), client.get_next_batch(people(2))
    for copy in copies:
        assert frontier(copy) == "".join(arm["arm"] for arm, *_ in expected[0]) == "BCD"
        assert_frame_equal(copy.get_next_batch(people(2)), expected[1])


def test_a_known_cost_can_be_an_objective_beside_a_guardrail():
    costs = pd.DataFrame({"arm": list(MARGIN), "cost": [0, 2, 1, 3, 0.5, 4]})
    strategy = rho_strategy(batches=3, arms=costs, protect=False)
    client = finished(strategy, objective="margin, -cost", constraints=["churn <= 5"])
    assert frontier(client) == "BCEA"
    table = client.estimate_tradeoff([{"margin": 1, "cost": 9}, {"margin": 1, "cost": 1.9}])
    assert table["cost"][0] == pytest.approx(0, abs=1e-9)
    with pytest.raises(InputError, match="learned must have a weight"):
        picks(client, cost=1)


def test_the_tradeoff_finds_the_policy_that_no_single_arm_matches(personal):
    table = personal.estimate_tradeoff([{"margin": 1}, {"margin": 1, "churn": 1}, {"churn": 1}])
    for metric, truth in {"margin": [1, 0.5, 0, 0], "churn": [1.05, 0.05, 0, 0]}.items():
        error = (table[f"{metric}_high"] - table[f"{metric}_low"]) / 3.92
        assert ((table[metric] - truth).abs() < 3.5 * error)[[0, 1, 3]].all()
    value = personal.estimate_policy_value(weights={"margin": 1, "churn": 1})
    assert value.helps and value.table["metric_name"][0] == "1*margin - 1*churn"
    assert table["on_frontier"][0]


def test_exports_and_dask_follow_the_weights(personal, tmp_path):
    weights, units = {"margin": 1, "churn": 1}, people(9)
    expected = np.where(units["x"], "A", "B").tolist()
    assert (chosen := personal.recommend(units, weights=weights))["arm"].tolist() == expected
    lazy = personal.recommend(dd.from_pandas(units, npartitions=2), weights=weights)
    assert lazy.compute(scheduler="synchronous")["arm"].tolist() == expected
    personal.export_recommendation(path := str(tmp_path / "policy.onnx"), weights=weights)
    served = onnxruntime.InferenceSession(path).run(["arm_name"], {"x": units["x"].to_numpy(float)})
    assert served[0].tolist() == chosen["arm_name"].tolist()
    personal.export_recommendation(tmp_path / "policy.sql", weights=weights, tree_depth=1)
    assert '"x"' in (tmp_path / "policy.sql").read_text()


def test_every_verb_answers_or_says_what_to_pass(personal, tmp_path):
    units = people(9)
    for verb, *arguments in [
        ("recommend", units),
        ("export_recommendation", tmp_path / "policy.onnx"),
        ("export_recommendation", tmp_path / "policy.sql"),
        ("predict_effects", units),
        *zip(["get_best_arms", "get_best_parameterization", "get_model", "get_stopping_summary"]),
        *zip(["estimate_winner", "estimate_policy_value", "estimate_gain_curve"]),
    ]:
        with pytest.raises(InputError, match=r"several objectives.*weights="):
            getattr(personal, verb)(*arguments)
    assert set(personal.estimate_effects()["metric_name"]) == {"margin", "churn"}
    assert personal.predict([{"arm": "B"}])[0]["margin"][0] == pytest.approx(1, abs=0.1)
    assert personal.predict_effects(units, metric="churn")["effect"].max() > 1.5
    cards = leaves(personal.compute_analyses(display=False))
    assert not [card.name for card in cards if isinstance(card, ErrorAnalysisCard)]
    assert [card.name for card in cards[:2]] == ["DecisionCard", "TradeoffCard"]
    assert cards[1].df["margin_weight"].count() == 9
    personal.write_report(tmp_path / "report.html")
    assert "could not be made" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "weights", [{"profit": 1}, {"margin": -1}, {"margin": np.nan}, {"margin": "1"}, {}, [1, 2]]
)
def test_weights_that_mean_nothing_are_refused(personal, weights):
    with pytest.raises(InputError, match="weight"):
        personal.recommend(people(9), weights=weights)


def test_what_does_not_fit_the_number_of_objectives_is_refused():
    one = finished(rho_strategy(batches=1), 1, objective="margin")
    for ask in (one.get_pareto_frontier, one.estimate_tradeoff):
        with pytest.raises(UnsupportedError, match="One objective"):
            ask()
    with pytest.raises(InputError, match="is for several objectives"):
        picks(one, margin=1)
    with pytest.raises(UnsupportedError, match="single metric"):
        new_client(rho_strategy(batches=1), objective="y + w, z").get_next_batch(people(0))
    with pytest.raises(DataRequiredError):
        new_client(rho_strategy(batches=1), objective="y, z").get_pareto_frontier()


PROBLEM = problems.FixedArms([0.2, 0.5, 0.8, 0.3], batches=2, batch_size=600).with_objectives(
    problems.Limit("churn", [1, 2, 4, 3], "<=", 5, noise_sd=1), threshold=0
)


def test_the_loss_of_hypervolume_matches_a_sum_of_rectangles():
    means = pd.DataFrame({"outcome": [0.2, 0.5, 0.8, 0.3], "churn": [1, 2, 4, 3]})
    whole = 0.2 * 4 + 0.3 * 3 + 0.3 * 1
    losses = [hypervolume_loss(PROBLEM, means, arms) for arms in ([0, 1, 2], [2, 3], [])]
    assert losses == pytest.approx([0, 1 - (0.3 * 2 + 0.5 * 1) / whole, 1])


def test_compare_scores_ours_axs_and_a_plain_split_by_their_frontiers():
    rivals = {"rho": rho_strategy(batches=2), "plain": EvenSplit(), "ax": ax_rivals(4)["factorial"]}
    result = compare(PROBLEM, rivals, 2, workers=1, progress=False)
    assert result.runs["hypervolume_loss"].tolist() == [0] * 6
    assert replicate(PROBLEM, rivals["rho"]).frontier == ["arm_2", "arm_1", "arm_0"]
