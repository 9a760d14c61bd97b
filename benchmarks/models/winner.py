"""How often the winner is the truly best arm, in the worlds that mislead a simple model."""

import argparse

import pandas as pd

from ax_rho import rho_strategy
from ax_rho.comparison import replicate
from ax_rho.comparison.problems import WrongModel


def run(kind, index):
    """A run that personalises, so that the arms go to different kinds of people."""
    problem = WrongModel(kind, goal="policy")
    strategy = rho_strategy(batches=problem.batches, features=list(problem.features))
    client = replicate(problem, strategy, index).client
    (winner,) = client.get_best_parameterization()[0].values()
    (parameter,) = client.experiment.search_space.parameters
    predicted = client.predict([{parameter: arm} for arm in problem.arms])
    means = pd.Series([next(iter(each.values()))[0] for each in predicted], problem.arms)
    right = winner == ("C" if kind == "fading_effect" else "B")
    return {
        "kind": kind,
        "right, %": 100 * right,
        "predict agrees, %": 100 * (means.idxmax() == winner),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--kinds", nargs="+", default=WrongModel.kinds)
    arguments = parser.parse_args()
    runs = pd.DataFrame(run(kind, i) for kind in arguments.kinds for i in range(arguments.runs))
    runs = pd.concat([runs, runs.assign(kind="all")])
    print(runs.groupby("kind", sort=False).agg(["mean", "sem"]).round(1).to_string())
