"""The long form of the stateful test: python -m benchmarks storage.sequences [count] [seed]"""

import argparse
import logging
import re
import sys
import warnings
from collections import defaultdict

from integration_tests.stateful.machine import run_sequences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=2000)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("--steps", type=int, default=8, help="the most calls in a sequence")
    parser.add_argument("--brief", action="store_true", help="leave out the tracebacks")
    args = parser.parse_args()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")

    failures = run_sequences(args.count, args.seed, args.steps)
    kinds = defaultdict(list)
    for failure in failures:
        kinds[re.sub(r"[\d.]+", "#", failure.cause)[:70]].append(failure)
    for found in kinds.values():
        shortest = min(found, key=lambda failure: len(failure.lines))
        print(f"\n{len(found)} x {shortest.cause[:300]}")
        print("\n".join(shortest.lines) if args.brief else shortest)
    print(f"\n{args.count - len(failures)} of {args.count} sequences passed.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
