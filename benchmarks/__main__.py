"""Runs a benchmark: python -m benchmarks TOPIC.NAME [ARGUMENTS]. Without a name, lists them."""

import ast
import runpy
import sys
from pathlib import Path


def summaries() -> dict[str, str]:
    """The first line of each runnable benchmark's docstring, by its name."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("*/*.py")):
        if 'if __name__ == "__main__"' in (source := path.read_text("utf-8")):
            summary = ast.get_docstring(ast.parse(source)).splitlines()[0]
            found[f"{path.parent.name}.{path.stem}"] = summary
    return found


if __name__ == "__main__":
    known = summaries()
    if len(sys.argv) < 2 or sys.argv[1] not in known:
        print("\n".join(f"{name:30} {summary}" for name, summary in known.items()))
        sys.exit(f"There is no benchmark {sys.argv[1]!r}." if sys.argv[1:] else 0)
    runpy.run_module(f"benchmarks.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)
