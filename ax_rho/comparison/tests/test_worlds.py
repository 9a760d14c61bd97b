import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ax_rho import uniform_strategy
from ax_rho.comparison import EvenSplit, Replication, Rival, replicate
from ax_rho.comparison.problems import FixedArms, LabelledTable, Limit, WrongModel
from ax_rho.errors import InputError


class Always(Rival):
    def __init__(self, choose):
        self.choose = choose

    def assign(self, people):
        return np.broadcast_to(self.choose(people), len(people)).astype(int)

    recommend = assign

    def learn(self, people, arms, outcomes):
        pass


@pytest.mark.parametrize("kind", WrongModel.kinds)
def test_a_worlds_outcomes_have_the_means_that_it_states(kind):
    problem = WrongModel(kind, guardrail="harmful", batches=2, batch_size=40_000)
    run = Replication(problem, Always(lambda people: 1))
    seen = pd.concat([run.run_batch(), run.run_batch()])
    for metric in ("outcome", "guardrail"):
        truth = run.true_means(metric)["B"]
        totals = (seen[metric] - truth).groupby(seen[problem.cluster or "unit_id"]).sum()
        assert abs(totals.mean()) < 4 * totals.sem()
        assert run.batches[metric].mean() == pytest.approx(truth)
    assert run.batches["broken"].iloc[-1] and run.recommendation["broken"]
    assert problem.feasible_arms.tolist() == [True, False, True]
    assert WrongModel(kind, guardrail="safe").feasible_arms.all()


def test_the_best_arm_is_the_one_from_now_on():
    run = replicate(WrongModel("fading_effect", batch_size=30), EvenSplit())
    assert (run.true_means().idxmax(), run.best_arm) == ("B", "C")
    assert WrongModel("harm_begins", guardrail="harmful").unforeseeable_batch == 1
    assert WrongModel("shifting_population", guardrail="harmful").unforeseeable_batch is None


@pytest.mark.parametrize(("cut", "broken"), [(1.0, False), (1.1, False), (9, True)])
def test_a_guardrail_is_judged_on_who_got_the_arm(cut, broken):
    problem = WrongModel("threshold", guardrail="harmful", batches=1, batch_size=20_000)
    row = replicate(problem, Always(lambda people: people["x"] < cut)).batches.iloc[0]
    harmed = stats.norm.cdf(cut) - stats.norm.cdf(1)
    assert row["guardrail"] == pytest.approx(10 - 6 * harmed, abs=0.05)
    assert row["broken"] == broken


def test_converters_report_first_and_the_rest_a_batch_later():
    run = Replication(WrongModel("early_converters", batches=2, batch_size=200), uniform_strategy())
    first = run.run_batch()
    assert run.client.get_log()["outcome"].dropna().tolist() == [1] * int(first["outcome"].sum())
    run.run_batch()
    assert run.client.get_log()["outcome"][:200].notna().all()
    assert run.finish().client.get_log()["outcome"].notna().all()


def test_an_even_split_keeps_clusters_whole_and_picks_the_best_plain_mean():
    run = Replication(WrongModel("unequal_clusters", batches=2, batch_size=300), EvenSplit())
    seen = pd.concat([run.run_batch(), run.run_batch()])
    assert seen.groupby("household")["arm"].nunique().max() == 1
    assert run.picked_arm == seen.groupby("arm")["outcome"].mean().idxmax()


def test_an_even_split_passes_over_an_arm_that_breaks_a_limit():
    problem = FixedArms([0, 9, 5], noise_sd=1, batches=1, batch_size=90).with_status_quo("arm_0")
    limit = Limit("revenue", [10, 8, 10], ">=", 0.9, noise_sd=1, relative=True)
    assert replicate(problem, EvenSplit()).picked_arm == "arm_1"
    assert replicate(problem.with_limits(limit), EvenSplit()).picked_arm == "arm_2"


LABELLED = pd.DataFrame({"row": range(50), "kind": ["low"] * 20 + ["high"] * 30})


def test_a_labelled_table_never_runs_on_the_rows_that_it_scores():
    problem = LabelledTable(
        LABELLED, label="kind", rates=(0.5, 0.2), held_out=10, batches=1, batch_size=8000
    )
    run = Replication(problem, EvenSplit())
    seen = run.run_batch()
    assert sorted([*seen["row"].unique(), *run.population["row"]]) == list(range(50))
    suited = seen["arm"] == LABELLED["kind"][seen["row"]].to_numpy()
    assert seen["outcome"].groupby(suited).mean().tolist() == pytest.approx([0.2, 0.5], abs=0.03)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LabelledTable(LABELLED, label="kind"), "held_out is 1000.*only 50 rows"),
        (lambda: LabelledTable(LABELLED, label="kind", rates=(0, 1)), "the larger first"),
        (lambda: LabelledTable(LABELLED, label="kind", features="row"), "a list of column names"),
        (lambda: LabelledTable(LABELLED.assign(arm=1), label="kind"), "own column 'arm'"),
        (lambda: LabelledTable("table.csv", label="kind"), "a pandas, Polars or Arrow table"),
        (lambda: WrongModel("u"), "kind must be one of"),
        (lambda: WrongModel("plain", guardrail=True), "guardrail must be"),
        (lambda: WrongModel("plain").with_status_quo("D"), "status quo must be one of"),
        (
            lambda: WrongModel("plain").with_limits(Limit("r", [1, 1, 1], ">=", 1, relative=True)),
            "call with_status_quo first",
        ),
    ],
)
def test_bad_input_is_refused_by_name(build, message):
    with pytest.raises(InputError, match=message):
        build()
