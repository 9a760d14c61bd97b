"""The strategies that users ask for by name, and the way to make one of any allocator."""

from typing import Any

from ax.core.trial_status import TrialStatus
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generation_strategy.transition_criterion import MinTrials

from ax_rho.allocators.interface import Allocator, Uniform
from ax_rho.allocators.real import Exploration, Real
from ax_rho.allocators.rho import Rho
from ax_rho.allocators.top_two import TopTwo
from ax_rho.ax_bridge.node import BatchNode
from ax_rho.errors import InputError
from ax_rho.extension import check_allocator
from ax_rho.options import settings_from, with_options

# Options of the other strategies, and the one value of each that REAL can honour.
FIXED_FOR_REAL = {"prior": None, "formula": None, "goal": "policy", "best_k": 1}


@with_options
def make_strategy(
    allocator: Allocator,
    *,
    batches: int | None = None,
    name: str | None = None,
    **options: Any,
) -> GenerationStrategy:
    """An Ax strategy from your own allocator, under all the limits and with all the results.

    Args:
        allocator: An instance of a class that is marked with `register`.
        batches: The number of batches in the run; by default there is no end.
        name: The name of the strategy's node; by default that of the allocator's class.
        options: As for every strategy.

    Returns:
        An Ax generation strategy.

    Raises:
        InputError: If an option is bad, or the allocator or its policy cannot be stored.

    Example:
        >>> from ax_rho.allocators.top_two import TopTwo
        >>> make_strategy(TopTwo(coin=1), features=["age"]).current_node.name
        'TopTwo'
    """
    return GenerationStrategy(
        nodes=[_node(name or type(allocator).__name__, allocator, batches, options)]
    )


@with_options
def rho_strategy(
    *, batches: int, myopic: bool = False, earn: float = 0.0, **options: Any
) -> GenerationStrategy:
    """RHO: plans the remaining batches, runs the first of them, and plans again.

    Args:
        batches: The number of batches in the run.
        myopic: Plan each batch as if it were the last.
        earn: From 0 to 1, the weight on outcomes earned during the run.
        options: As for every strategy.

    Returns:
        An Ax generation strategy.

    Raises:
        InputError: If an option is unknown or out of range.

    Example:
        >>> strategy = rho_strategy(batches=5, features=["age", "channel"])
    """
    allocator = _rho(batches, myopic, earn)
    return make_strategy(allocator, batches=batches, name="RHO", **options)


@with_options
def top_two_strategy(
    *, batches: int | None = None, coin: float = 0.5, **options: Any
) -> GenerationStrategy:
    """Top-Two Thompson sampling, with computed probabilities.

    Args:
        batches: The number of batches in the run; by default there is no end.
        coin: The chance of the sampled best arm rather than its challenger. At 1 this is plain
            Thompson sampling.
        options: As for every strategy.

    Returns:
        An Ax generation strategy.

    Raises:
        InputError: If an option is unknown or out of range.

    Example:
        >>> strategy = top_two_strategy(batches=5, features=["age", "channel"])
    """
    allocator = TopTwo(coin=coin)
    return make_strategy(allocator, batches=batches, name="TopTwo", **options)


@with_options
def real_strategy(
    *,
    batches: int | None = None,
    exploration: Exploration = "posterior",
    rank: int | None = None,
    noise_variance: float | None = None,
    penalty: float | None = None,
    gap: float | None = None,
    **options: Any,
) -> GenerationStrategy:
    """REAL-Bandit: earns during the run, with many arms and features that share a few factors.

    Args:
        batches: The number of batches in the run. Knowing it lets REAL explore less.
        exploration: "posterior" samples the low-rank factors. "forced" is the algorithm of
            Hamidi, Bayati and Gupta: uniform batches, two estimates and a gap filter.
        rank: The number of factors; by default it is learned.
        noise_variance: Of one unit's objective; by default it is learned.
        penalty: For "forced": the weight on the nuclear norm, against half the sum of squared
            errors; by default it is chosen on held-out rows.
        gap: For "forced": arms further than this behind under the forced estimate are not
            played; by default it follows that estimate's error.
        options: As for every strategy.

    Returns:
        An Ax generation strategy.

    Raises:
        InputError: If an option is unknown or out of range.

    Example:
        >>> strategy = real_strategy(batches=5, features=["age", "channel"])
    """
    allocator = _real(
        options,
        exploration=exploration,
        rank=rank,
        noise_variance=noise_variance,
        penalty=penalty,
        gap=gap,
    )
    return make_strategy(allocator, batches=batches, name="REAL", **options)


@with_options
def uniform_strategy(*, batches: int | None = None, **options: Any) -> GenerationStrategy:
    """An even split, within the same limits and with the same model behind its recommendations.

    Args:
        batches: The number of batches in the run; by default there is no end.
        options: As for every strategy.

    Returns:
        An Ax generation strategy.

    Raises:
        InputError: If an option is unknown or out of range.

    Example:
        >>> strategy = uniform_strategy(features=["age"])
    """
    return make_strategy(Uniform(), batches=batches, **options)


@with_options
def rho_node(
    *,
    batches: int,
    myopic: bool = False,
    earn: float = 0.0,
    name: str = "RHO",
    transition_to: str | None = None,
    **options: Any,
) -> BatchNode:
    """The node of `rho_strategy`, to combine with Ax's own.

    Args:
        batches: As for `rho_strategy`.
        myopic: As for `rho_strategy`.
        earn: As for `rho_strategy`.
        name: The node's name.
        transition_to: The node that takes over once this one's `batches` are complete.
        options: As for every strategy.

    Returns:
        A node for a `GenerationStrategy`.

    Raises:
        InputError: If an option is unknown or out of range.

    Example:
        >>> node = rho_node(batches=3, transition_to="Later")
    """
    allocator = _rho(batches, myopic, earn)
    return _node(name, allocator, batches, options, transition_to)


@with_options
def top_two_node(
    *,
    batches: int | None = None,
    coin: float = 0.5,
    name: str = "TopTwo",
    transition_to: str | None = None,
    **options: Any,
) -> BatchNode:
    """The node of `top_two_strategy`, to combine with Ax's own.

    Args:
        batches: As for `top_two_strategy`.
        coin: As for `top_two_strategy`.
        name: The node's name.
        transition_to: The node that takes over once this one's `batches` are complete.
        options: As for every strategy.

    Returns:
        A node for a `GenerationStrategy`.

    Raises:
        InputError: If an option is unknown or out of range.

    Example:
        >>> node = top_two_node(batches=3, transition_to="Later")
    """
    allocator = TopTwo(coin=coin)
    return _node(name, allocator, batches, options, transition_to)


@with_options
def real_node(
    *,
    batches: int | None = None,
    exploration: Exploration = "posterior",
    rank: int | None = None,
    noise_variance: float | None = None,
    penalty: float | None = None,
    gap: float | None = None,
    name: str = "REAL",
    transition_to: str | None = None,
    **options: Any,
) -> BatchNode:
    """The node of `real_strategy`, to combine with Ax's own.

    Args:
        batches: As for `real_strategy`.
        exploration: As for `real_strategy`.
        rank: As for `real_strategy`.
        noise_variance: As for `real_strategy`.
        penalty: As for `real_strategy`.
        gap: As for `real_strategy`.
        name: The node's name.
        transition_to: The node that takes over once this one's `batches` are complete.
        options: As for every strategy.

    Returns:
        A node for a `GenerationStrategy`.

    Raises:
        InputError: If an option is unknown or out of range.

    Example:
        >>> node = real_node(batches=3, transition_to="Later")
    """
    allocator = _real(
        options,
        exploration=exploration,
        rank=rank,
        noise_variance=noise_variance,
        penalty=penalty,
        gap=gap,
    )
    return _node(name, allocator, batches, options, transition_to)


def _rho(batches: int | None, myopic: bool, earn: float) -> Rho:
    if batches is None:
        raise InputError("RHO plans for a horizon, so it needs `batches`.")
    return Rho(myopic=myopic, earn=earn)


def _real(options: dict[str, Any], **own: Any) -> Real:
    for option, honoured in FIXED_FOR_REAL.items():
        if (value := options.get(option)) not in (None, honoured):
            raise InputError(
                f"real_strategy cannot honour {option}={value!r}. Leave it out, or use "
                "rho_strategy or top_two_strategy."
            )
    if options.get("model") == "low_rank":
        del options["model"]  # It is the default, which takes `rank` and `noise_variance`.
    for option in ("rank", "noise_variance"):
        if own[option] is not None and options.get("model") is not None:
            raise InputError(f"{option} describes the low-rank model; leave out it or `model`.")
    return Real(**own)


def _node(
    name: str,
    allocator: Allocator,
    batches: int | None,
    options: dict[str, Any],
    transition_to: str | None = None,
) -> BatchNode:
    """A node that, given `transition_to`, hands over to the node of that name after `batches`."""
    settings, criteria = settings_from(batches, options), []
    check_allocator(allocator, settings)
    if transition_to is not None:
        if batches is None:
            raise InputError("transition_to needs `batches`.")
        criteria = [MinTrials(batches, transition_to, only_in_statuses=[TrialStatus.COMPLETED])]
    return BatchNode(name, BatchNode.stored_text(settings, allocator), criteria)
