"""Users' own models, allocators and policies: their registration, and the checks at set-up."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import botorch.models
import torch
from gpytorch.models import ExactGP

from ax_rho.allocators.interface import Allocator, NextBatch, Plan, steady_sample
from ax_rho.data.settings import Settings
from ax_rho.data.tables import codec
from ax_rho.errors import InputError
from ax_rho.models.belief import LinearBelief, OutcomeModel
from ax_rho.models.fitting import BUILT_IN, chosen_model, is_gaussian
from ax_rho.models.from_botorch import StockGP
from ax_rho.models.hierarchical import fit
from ax_rho.models.statistics import summarise

Class = TypeVar("Class", bound=type)

_NAMESPACED = re.compile(r"(?!ax_rho\.)\w+(\.\w+)+")
REGISTERED: dict[str, type] = {}  # Users' classes, which other processes must be told of.


def register(name: str) -> Callable[[Class], Class]:
    """Let a model, allocator or policy be stored with an experiment. Nothing is pickled.

    The class is a frozen dataclass, and its fields are what is stored: numbers, text, tuples,
    dictionaries, tensors, tables, beliefs and other registered classes. Import the module that
    registers it before you use an experiment that was stored with it.

    Args:
        name: What stored experiments call it, as "your_package.Name". Keep it for good.

    Returns:
        A class decorator.

    Raises:
        InputError: If the name has no namespace or is taken, or the class is no frozen dataclass.

    Example:
        >>> from dataclasses import dataclass
        >>> @register("shop.Cautious")
        ... @dataclass(frozen=True)
        ... class Cautious:
        ...     def plan(self, batch, generator):
        ...         return batch.even_plan()
    """
    if not isinstance(name, str) or not _NAMESPACED.fullmatch(name):
        raise InputError(f"register needs a name such as 'your_package.Name', not {name!r}.")

    def mark(cls: Class) -> Class:
        if not getattr(vars(cls).get("__dataclass_params__"), "frozen", False):
            raise InputError(f"Put @dataclass(frozen=True) on {cls.__name__}, below @register.")
        # A notebook cell that is run again makes a new class of the same name.
        if (earlier := REGISTERED.get(name, cls)).__name__ != cls.__name__:
            raise InputError(f"The name {name!r} is taken by the class {earlier.__name__}.")
        REGISTERED[name] = cls
        return codec.registered(name)(cls)

    return mark


def storable_model(model: Any) -> Any:
    """The `model=` option as it is stored."""
    name = getattr(model, "__name__", "")
    if (
        name in botorch.models.__all__
        and getattr(botorch.models, name) is model
        and issubclass(model, ExactGP)
    ):
        return StockGP(name)
    if isinstance(model, str) and model in BUILT_IN:
        return model
    if isinstance(model, type) or not isinstance(model, OutcomeModel):
        raise InputError(
            f"model is {model!r}. Give one of {list(BUILT_IN)}, an exact GP class from "
            "botorch.models, or an instance of your own BoTorchModel or OutcomeModel."
        )
    _require_storable(model, "model")
    return model


def check_allocator(allocator: Any, settings: Settings) -> None:
    """Refuse now what would otherwise fail at the second batch, when the first is under way."""
    if isinstance(allocator, type) or not isinstance(allocator, Allocator):
        raise InputError(f"{allocator!r} is not an allocator: an instance with a `plan` method.")
    model = chosen_model(settings.model, allocator)
    if getattr(allocator, "needs_gaussian", False) and not is_gaussian(model):
        raise InputError(
            f"{type(allocator).__name__} needs a belief that is Gaussian and linear in some basis, "
            f"which model={settings.model!r} does not give. Use top_two_strategy with it."
        )
    for option in ("prior", "formula"):
        if getattr(settings, option) is not None and not is_gaussian(model):
            raise InputError(
                f'{type(model).__name__} cannot honour `{option}`; model="linear" can.'
            )
    _require_storable(allocator, "allocator")
    if type(allocator) in REGISTERED.values() and (plan := _rehearsed(allocator)) is not None:
        if not isinstance(plan, Plan):
            raise InputError(f"{type(allocator).__name__}.plan must return a Plan.")
        _require_storable((plan.policy, plan.memory), "policy")


def _rehearsed(allocator: Allocator) -> object:
    """The allocator's plan on a few made-up rows; None if it needs more than they offer."""
    generator = torch.Generator().manual_seed(0)
    design = torch.randn(30, 3, generator=generator, dtype=torch.float64)
    outcome, design[:, 0] = design[:, 0].clone(), 1
    belief = LinearBelief(fit(summarise(design, torch.arange(30) % 3, outcome, 3)))
    try:
        return allocator.plan(NextBatch.of(belief, steady_sample(design, 2)), generator)
    except (IndexError, KeyError, NotImplementedError, RuntimeError, ValueError):
        return None  # It may read the rows, or be written for one experiment's arms.


def _require_storable(value: object, what: str) -> None:
    try:
        codec.loads(codec.dumps(value))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The {what} cannot be stored: {error}. Make each class of your own a frozen "
            "dataclass, and mark it with @ax_rho.register('your_package.Name')."
        ) from error
