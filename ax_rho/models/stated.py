"""The named coefficients of a stated `Prior`, as terms of the linear model."""

import torch
from torch import Tensor

from ax_rho.data.arms import Arms
from ax_rho.data.prior import CONSTANT, Prior
from ax_rho.data.tables.encoding import Encoding
from ax_rho.data.tables.frames import as_text, holds_numbers, numbers
from ax_rho.errors import InputError


def stated_terms(prior: Prior, arms: Arms, encoding: Encoding) -> tuple[Tensor, Tensor]:
    """The prior's mean (n_arms, n_columns), and its loadings on standard normal factors."""
    names, means = zip(*prior.coefficients, strict=True)
    terms = torch.stack([_term(name, arms, encoding) for name in names], -1)
    covariance = terms.new_tensor(prior.covariance)
    sd = covariance.diagonal().sqrt()  # Coefficients may differ in size by many digits.
    variances, axes = torch.linalg.eigh((covariance / sd.outer(sd)).nan_to_num(0.0, 0.0, 0.0))
    root = sd[:, None] * axes * variances.clamp_min(0).sqrt() @ axes.T
    return terms @ terms.new_tensor(means), terms @ root


def _term(name: str, arms: Arms, encoding: Encoding) -> Tensor:
    """What one unit of a coefficient adds to each arm's slopes, (n_arms, n_columns)."""
    by_arm, of_unit = torch.ones(len(arms), dtype=torch.float64), set()
    features = {feature.name: feature for feature in encoding.features}
    for factor in [] if name == CONSTANT else name.split(":"):
        column, is_level, value = factor.partition("=")
        if column in arms.space.parameters or column in arms.attributes:
            by_arm = by_arm * _arm_factor(name, arms, column, value if is_level else None)
        elif column in features:
            of_unit.add(factor)
        else:
            raise InputError(
                f"The prior's coefficient {name!r} names {column!r}, which is not a feature, a "
                "parameter or an arm's attribute."
            )
    columns = [set(label.split(":")) for label in encoding.labels[1:]]
    chosen = [not of_unit, *(column == of_unit for column in columns)]
    # A category's value has no column until enough people have had it.
    is_awaited = any("=" in f and not features[f.partition("=")[0]].is_number for f in of_unit)
    if not any(chosen) and not is_awaited:
        raise InputError(
            f"The prior's coefficient {name!r} fits none of the features' columns, which are "
            f"{encoding.labels[1:]}. A product of features needs a `formula` that has it."
        )
    return by_arm.outer(by_arm.new_tensor(chosen))


def _arm_factor(name: str, arms: Arms, column: str, value: str | None) -> Tensor:
    values = arms.table[column] if column in arms.space.parameters else arms.attributes[column]
    if value is None and holds_numbers(values):
        return torch.tensor(numbers(values)).nan_to_num()
    texts = [as_text(each) for each in values]
    if value not in texts:
        raise InputError(
            f"In the prior's coefficient {name!r}, give a value that an arm has, as in "
            f"'{column}={texts[0]}'."
        )
    return torch.tensor([text == value for text in texts])
