"""How much of the package one `get_next_batch` enters: files, and snapshots taken.

python -m benchmarks speed.pipeline
"""

import sys
from collections import Counter
from pathlib import Path

import ax_rho
from integration_tests.helpers import by_arm, new_client, people, run

PACKAGE = Path(ax_rho.__file__).parent


def calls_made(call):
    """How often `call` enters each of the package's functions, by file and name."""
    calls = Counter()

    def note(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(str(PACKAGE)):
            calls[str(Path(code.co_filename).relative_to(PACKAGE)), code.co_qualname] += 1

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return calls


def third_batch(strategy):
    client, units = new_client(strategy), people(2)
    run(client, 2, y=by_arm(B=0.1))
    return calls_made(lambda: client.get_next_batch(units))


if __name__ == "__main__":
    for name in ("rho", "top_two", "real"):
        calls = third_batch(getattr(ax_rho, f"{name}_strategy")(batches=5, features=["age"]))
        files = sorted({file for file, _ in calls})
        snapshots = calls["data/snapshot.py", "Snapshot.take"]
        print(f"{name}: {snapshots} snapshot, {len(files)} files: {' '.join(files)}")
