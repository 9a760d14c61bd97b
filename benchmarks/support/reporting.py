"""What the regret benchmarks share: their command line, and cells with standard errors."""

import argparse
from collections.abc import Callable

import pandas as pd

from ax_rho.comparison import Comparison, compare


class Bench:
    """Parses the command line, and runs the parts that it names (all of them by default)."""

    def __init__(self, description: str, *, needs_data: bool = False) -> None:
        parser = argparse.ArgumentParser(description=description)
        if needs_data:
            parser.add_argument("data", help="the folder that holds the data files")
        parser.add_argument("parts", nargs="*")
        parser.add_argument("--scale", type=float, default=1, help="multiplies all replications")
        parser.add_argument("--workers", type=int, default=1)
        parser.add_argument("--only", nargs="*", help="names of problems, where a part has many")
        parser.add_argument("--checkpoint", help="a folder to resume from; clear it after edits")
        self.parser, self.args = parser, parser.parse_args()
        self.options = {
            "workers": self.args.workers,
            "checkpoint": self.args.checkpoint,
            "progress": False,
        }

    def count(self, replications: int) -> int:
        return max(2, round(replications * self.args.scale))

    def compare(self, problem, strategies, replications: int, **others: int) -> Comparison:
        """`others` gives the replications of single strategies, by name."""
        counts = {name: self.count(others.get(name, replications)) for name in strategies}
        return compare(problem, strategies, counts, **self.options)

    def run(self, *parts: Callable[["Bench"], None]) -> None:
        by_name = {part.__name__: part for part in parts}
        if unknown := set(self.args.parts) - set(by_name):
            self.parser.error(f"no part {min(unknown)!r}; choose from {', '.join(by_name)}")
        for name in self.args.parts or by_name:
            by_name[name](self)


def cells(table: pd.DataFrame, value: str, sem: str, form: str) -> pd.Series:
    table = table.set_index("strategy")
    return table[value].map(form.format) + " ± " + table[sem].map(form.format)


def percent(result: Comparison, baseline: str, metric: str) -> pd.Series:
    relative = result.relative_to(baseline, metric)
    return cells(relative, "percent", "percent_sem", "{:.1f}").drop(baseline)


def show(title: str, rows: dict[str, pd.Series]) -> None:
    table = pd.DataFrame(rows.values(), index=list(rows)).fillna("")
    print(f"\n{title}\n\n{table.to_markdown(disable_numparse=True)}", flush=True)
