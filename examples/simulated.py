"""A made-up campaign that the loop examples share: e-mail B is the best."""

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

VISIT_RATE = pd.Series({"A": 0.10, "B": 0.20, "C": 0.12})
EMAIL = ChoiceParameterConfig("email", list(VISIT_RATE.index), "str", is_ordered=False)
rng = np.random.default_rng(0)


def customers(batch_number: int, size: int = 2000) -> pd.DataFrame:
    ids = np.arange(size) + batch_number * size
    return pd.DataFrame({"unit_id": ids, "age": rng.integers(18, 80, size)})


def visits(assignment: pd.DataFrame) -> pd.Series:
    return assignment["email"].map(VISIT_RATE) > rng.random(len(assignment))
