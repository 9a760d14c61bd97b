"""The people of a sequence, what their arms cost, and how they respond."""

import uuid
from decimal import Decimal

import numpy as np
import pandas as pd

# A is the status quo, and D joins later, if at all.
PRICES = pd.DataFrame({"t": list("ABCD"), "cost": [0, 1, 0.5, 2], "postage": [0, 0.1, 0.1, 0.2]})
GAIN = {"A": 0.0, "B": 0.8, "C": 0.4, "D": 0.6}

ID_TYPES = {
    "int": lambda numbers: pd.Series(numbers),
    "text": lambda numbers: pd.Series([f"u{n:05}" for n in numbers]),
    "decimal": lambda numbers: pd.Series([Decimal(1234567890123456001 + int(n)) for n in numbers]),
    "big": lambda numbers: pd.Series([2**70 + int(n) for n in numbers], dtype=object),
    "uuid": lambda numbers: pd.Series([uuid.UUID(int=int(n)) for n in numbers]),
}


def people(numbers, ids="int"):
    """A person's columns follow from their number, but for `ok`, which depends on their company."""
    numbers = np.asarray(numbers)
    return pd.DataFrame(
        {
            "unit_id": ID_TYPES[ids](numbers),
            "number": numbers,
            "home": numbers // 2,
            "x": np.sin(numbers * 12.9898) * 1.5,
            "site": np.array(["north", "south", "west"])[numbers // 2 % 3],
            "store": pd.Categorical(101 + numbers % 2),
            "basket": 0.5 + numbers % 5 / 4,
            "ok": (numbers // 2 + len(numbers)) % 4 > 0,
        }
    )


def outcomes(rows):
    """`y` is the objective, `r` is for guardrails, and `bought` is 0 or 1."""
    rng = np.random.default_rng(rows[["number", "trial_index"]].to_numpy().sum())
    arm, noise = rows["t"], rng.normal(size=(3, len(rows)))
    return rows[["unit_id", "trial_index"]].assign(
        y=2 + arm.map(GAIN) + 0.5 * rows["x"] * (arm == "C") + 0.5 * noise[0],
        r=10 - 2.0 * (arm == "B") + 0.3 * noise[1],
        bought=1.0 * (noise[2] > 0.5),
    )
