"""A large batch's probabilities, worked out and rounded a block of rows at a time.

That is possible where no limit ties one unit to another. The table of doubles, which would be most
of the memory and of the time, then never exists.
"""

from collections.abc import Iterator

from torch import Tensor

from ax_rho.batch.policy import BatchPolicy
from ax_rho.data.people import People
from ax_rho.data.tables.rounding import MANY_NUMBERS, Rounded
from ax_rho.limits.shares import feasible_set
from ax_rho.limits.solver import Limits
from ax_rho.linalg import block_rows


def goes_in_blocks(terms: Limits) -> bool:
    """Whether the batch is large, and each unit's probabilities and draw are its own affair."""
    rows = terms.rows
    tied = terms.hard.limits or terms.shares or terms.steps or terms.guardrails or terms.watched
    is_drawn_together = terms.hard.balanced or rows.stratum is not None
    return len(rows) * len(terms.arms) >= MANY_NUMBERS and not (tied or is_drawn_together)


def in_blocks(policy: BatchPolicy, people: People) -> tuple[Tensor | Rounded, Tensor]:
    """The probabilities, as one row if all people have the same, and the arms' shares."""
    device, shares = people.size.device, people.size.new_zeros(len(policy.offered))

    def probabilities(some: People) -> Tensor:
        scores = policy.policy.log_weights(some.design, some.mask)
        return feasible_set(some, policy.reserve).project(scores)

    def blocks() -> Iterator[Tensor]:
        shares.zero_()
        for some in people.blocks(block_rows(device, len(shares))):
            yield (rows := probabilities(some))
            shares.add_(some.size @ rows)

    first = probabilities(people.take(slice(9)))
    if (first == first[0]).all() and all((rows == first[0]).all() for rows in blocks()):
        return first[:1], first[0]
    return policy.rounded(blocks, len(people), device), shares / people.size.sum()
