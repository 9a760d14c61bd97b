from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from ax_rho import (
    InputError,
    Share,
    make_strategy,
    register,
    rho_strategy,
    top_two_strategy,
    uniform_strategy,
)
from ax_rho.allocators.interface import Plan, fixed_policy
from ax_rho.comparison import Comparison, EvenSplit, ax_rivals, compare, replicate
from ax_rho.comparison.problems import (
    DataExhaustedError,
    FixedArms,
    Limit,
    Personalization,
    RandomArms,
    Replay,
    WrongModel,
)

SMALL = FixedArms([0.0, 0.2, 0.3], noise_sd=1, batches=2, batch_size=30)


def run(problem, strategies, replications, **options):
    return compare(problem, strategies, replications, **{"workers": 1, "progress": False} | options)


def assert_same(one, other):
    pd.testing.assert_frame_equal(
        one.runs.drop(columns="seconds"), other.runs.drop(columns="seconds")
    )


def assert_near(result, metric, expected):
    row = result.table.set_index("metric").loc[metric]
    assert abs(row["mean"] - expected) < 3.5 * row["sem"]


@pytest.mark.parametrize("size", [100, 1_000_000])
def test_two_even_arms_match_the_normal_law(size):
    gap = 2 / np.sqrt(size)  # One standard error of the difference.
    problem = FixedArms([gap, 0], noise_sd=1, batches=1, batch_size=size, minimize=True)
    result = run(problem, {"uniform": uniform_strategy()}, 480)
    assert_near(result, "right_pick", stats.norm.cdf(1))
    assert_near(result, "regret", gap * stats.norm.sf(1))
    np.testing.assert_allclose(result.runs["cumulative_regret"], gap * size / 2)


def test_expected_regret_matches_the_closed_form_with_less_noise():
    problem = RandomArms(n_arms=2, effect_sd=1, noise_sd=2, batches=1, batch_size=8)
    result = run(problem, {"uniform": uniform_strategy()}, 800)
    # E max of two N(0, v) is sqrt(v / pi); the posterior means have half the prior's variance.
    exact = (1 - np.sqrt(0.5)) / np.sqrt(np.pi)
    assert_near(result, "regret", exact)
    assert_near(result, "expected_regret", exact)
    assert result.runs["expected_regret"].std() < result.runs["regret"].std() / 2


@pytest.mark.parametrize("size", [200, 5000])
def test_every_rival_runs_through_ax_and_finds_a_clear_winner(size):
    problem = FixedArms([5, 5, 0, 5], noise_sd=1, batches=3, batch_size=size, minimize=True)
    runs = run(problem.with_status_quo("arm_1"), ax_rivals(4), 1).runs.set_index("strategy")
    assert runs[["right_pick", "own_right_pick"]].eq(1).all(axis=None)
    lost = runs["cumulative_regret"] / (5 * size)
    assert lost["factorial"] == pytest.approx(2.25)
    assert lost[["thompson", "eb_thompson"]].tolist() == pytest.approx([0.75, 0.75])
    assert lost[["thompson_top2", "botorch"]].tolist() == pytest.approx([1.75, 1.75], abs=0.01)


@pytest.mark.parametrize("size", [40, 1200])
def test_rivals_survive_batches_without_a_success(size):
    problem = FixedArms([0, 0, 0, 0], batches=3, batch_size=size)
    assert run(problem, ax_rivals(4), 1).runs["regret"].eq(0).all()


def test_a_rivals_own_pick_is_blind_to_features_but_its_data_is_not():
    problem = Personalization(context_variance=5, noise_variance=1e-4, batches=1, batch_size=300)
    runs = run(problem, {"factorial": ax_rivals(10)["factorial"]}, 2).runs
    assert (runs["regret"] < runs["own_regret"] / 100).all()


def test_violations_count_the_batches_that_broke_a_limit():
    problem = FixedArms([0, 1, 9], noise_sd=0.1, batches=2, batch_size=300)
    limited = problem.with_limits(Limit("cost", [0, 1, 8], "<=", 2))
    prices = pd.DataFrame({"arm": problem.arms, "cost": [0, 1, 8]})
    strategies = {"blind": ax_rivals(3)["factorial"], "rho": rho_strategy(batches=2, arms=prices)}
    runs = run(limited, strategies, 1).runs
    assert runs["violations"].tolist() == [1, 0]
    assert runs[["regret", "own_regret", "own_violation"]].eq(0).all(axis=None)


def test_results_do_not_depend_on_workers_or_on_the_other_strategies():
    strategies = {"rho": rho_strategy(batches=2), "thompson": ax_rivals(3)["thompson"]}
    counts = {"rho": 20, "thompson": 5}
    alone = run(SMALL, strategies, counts)
    with ThreadPoolExecutor(2) as threads:
        assert_same(alone, run(SMALL, strategies, counts, executor=threads))
    assert_same(Comparison(alone.runs[:20]), run(SMALL, {"rho": strategies["rho"]}, 20))
    other = run(SMALL, strategies, counts, seed=1)
    assert (other.runs["cumulative_regret"] != alone.runs["cumulative_regret"]).any()


def test_a_dask_client_gives_the_same_results():
    distributed = pytest.importorskip("distributed")
    strategies = {"top_two": top_two_strategy(), "sobol": ax_rivals(3)["sobol"]}
    local = {"processes": False, "n_workers": 1, "protocol": "tcp://", "host": "127.0.0.1"}
    with distributed.Client(dashboard_address=None, **local) as client:
        assert_same(run(SMALL, strategies, 5), run(SMALL, strategies, 5, executor=client))


def test_a_checkpoint_is_reused_only_for_the_same_work(tmp_path):
    def resumed(problem=SMALL, coin=0.5, **options):
        return run(problem, {"a": top_two_strategy(coin=coin)}, 80, checkpoint=tmp_path, **options)

    first = resumed()
    kept, lost = sorted(tmp_path.iterdir())
    lost.unlink()
    second = resumed()
    assert_same(first, second)
    assert (first.runs["seconds"] == second.runs["seconds"]).tolist() == [True] * 64 + [False] * 16

    resumed(seed=1)
    resumed(coin=1)
    resumed(FixedArms([0.0, 0.2, 0.4], noise_sd=1, batches=2, batch_size=30))
    assert len(list(tmp_path.iterdir())) == 8
    kept.write_text("{")
    with pytest.raises(ValueError, match=f"{kept.name} cannot be read"):
        resumed()


def test_running_out_of_data_names_the_strategy():
    table = pd.DataFrame({"arm": ["a", "b"] * 5, "y": range(10)})
    replay = Replay(table, arm="arm", outcome="y", batches=2, batch_size=8)
    with pytest.raises(DataExhaustedError, match=r"(?s)batch 2 of 2.*strategy 'even'"):
        run(replay, {"even": uniform_strategy()}, 1)


def test_relative_errors_are_paired_and_match_the_bootstrap():
    rng = np.random.default_rng(0)
    base = rng.exponential(size=400)
    other = (base / 2 + rng.normal(0, 0.1, 400))[:300]
    parts = {"base": base, "other": other}
    runs = pd.concat(
        pd.DataFrame({"strategy": name, "replication": range(len(x)), "regret": x})
        for name, x in parts.items()
    )
    row = Comparison(runs).relative_to("base").iloc[1]
    rows = rng.integers(300, size=(4000, 300))
    ratios = 100 * other[rows].mean(1) / base[rows].mean(1)
    assert row["percent"] == pytest.approx(100 * other.mean() / base[:300].mean())
    assert row["percent_sem"] == pytest.approx(ratios.std(), rel=0.05)
    assert row["difference_sem"] == pytest.approx(stats.sem(other - base[:300]))


def test_plots_draw_the_tables_and_keep_names_as_text():
    result = run(SMALL, {"<b>even</b>": uniform_strategy()}, 16)
    (bar,), (line,) = result.plot("cumulative_regret").data, result.plot_curves().data
    assert bar.y.tolist() == ["&lt;b&gt;even&lt;/b&gt;"]
    assert bar.x.tolist() == pytest.approx([8])
    assert (line.x.tolist(), line.y.tolist()) == ([30, 60], pytest.approx([4, 8]))


@pytest.mark.parametrize(
    ("strategies", "replications", "message"),
    [
        ({}, 1, "one or more names"),
        ({"a": "thompson"}, 1, "'a' needs a text name and an Ax GenerationStrategy"),
        ({"a": uniform_strategy()}, 0, "replications must be a positive"),
        ({"a": uniform_strategy()}, {"b": 1}, r"replications names \['b'\]"),
        ({"a": rho_strategy(batches=1)}, 1, "horizon"),
        ({"a": rho_strategy(batches=2, features=["age"])}, 1, "'age'"),
    ],
)
def test_bad_input_is_refused_by_name(strategies, replications, message):
    with pytest.raises(Exception, match=message):
        run(SMALL, strategies, replications)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "abacus"}, "device 'abacus' cannot be used"),
        ({"seed": -1}, "seed must be"),
        ({"fast": "no"}, "fast must be True or False"),
        ({"power": True}, "power needs a status quo"),
        ({"executor": 4}, "executor must be"),
        ({"checkpoint": 4}, "checkpoint must name a directory"),
    ],
)
def test_a_bad_option_is_an_input_error(options, message):
    with pytest.raises(InputError, match=message):
        run(SMALL, {"a": uniform_strategy()}, 1, **options)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("fast", [True, False])
def test_a_device_replaces_each_strategys_own_and_changes_no_score(device, fast):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("There is no GPU.")
    problem = Personalization(batches=2, n_arms=3)
    options = {"features": problem.features, "shares": [Share(least=0.2)]}
    here, there = (top_two_strategy(device=own, **options) for own in ("cpu", "meta"))
    assert_same(
        run(problem, {"a": here}, 2, fast=fast),
        run(problem, {"a": there}, 2, fast=fast, device=device),
    )
    assert there.current_node.settings.device == "meta"


def test_a_users_allocator_runs_in_other_processes_with_luck_of_its_own():
    @register("tests.OneArmAtRandom")
    @dataclass(frozen=True)
    class OneArmAtRandom:
        def plan(self, batch, generator):
            return Plan(fixed_policy(1e3 * torch.rand(3, generator=generator).double()))

    strategies = {"own": make_strategy(OneArmAtRandom(), floor=0), "rho": rho_strategy(batches=2)}
    here = run(SMALL, strategies, 5)
    assert here.runs["cumulative_regret"][:5].round().nunique() > 1
    assert_same(here, run(SMALL, strategies, 5, workers=2))


@pytest.mark.parametrize("kind", ["threshold", "early_converters", "unequal_clusters"])
def test_a_guarded_world_is_scored_as_its_replications_show(kind):
    problem = WrongModel(kind, guardrail="harmful", batches=2, batch_size=300)
    strategies = {"plain": EvenSplit(), "rho": rho_strategy(batches=2, **problem.options)}
    runs = run(problem, strategies, 1).runs.set_index("strategy")
    for name, strategy in strategies.items():
        alone = replicate(problem, strategy)
        assert runs.loc[name, "violations"] == alone.batches["broken"].mean()
        assert runs.loc[name, "own_right_pick"] == (alone.picked_arm == alone.best_arm)
        assert runs.loc[name, "own_violation"] == (alone.picked_arm == "B")


@pytest.mark.parametrize("size", [50, 3000])
def test_a_binding_budget_is_kept_in_every_batch_and_all_but_spent(size):
    costs = [3, 0, 7, 1]
    problem = FixedArms(costs, noise_sd=3, batches=3, batch_size=size)
    priced = problem.with_limits(Limit("cost", costs, "<=", 2))
    prices = pd.DataFrame({"arm": problem.arms, "cost": costs})
    runs = run(priced, {"even": uniform_strategy(arms=prices)}, 64).runs
    assert runs["violations"].eq(0).all()
    # The outcome's mean is the cost, and regret is measured from the arm that costs 1.
    spent = 1 - runs["cumulative_regret"] / (3 * size)
    assert spent.between(2 - 20 / size, 2).all()
