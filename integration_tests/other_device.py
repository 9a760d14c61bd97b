"""A second device for machines without one: real numbers that refuse to mix with the processor's.

Its tensors say that they are on "meta", and follow CUDA's rules. Operands must be on one device,
save for scalars and indices, and neither NumPy nor the processor's generators can reach them.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = "meta"
aten = torch.ops.aten
MATMUL = {torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Elsewhere(torch.Tensor):
    @staticmethod
    @torch.inference_mode(False)
    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, numbers.shape, dtype=numbers.dtype, device=DEVICE, **layout
        )
        tensor.numbers = numbers
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def tolist(self):
        return self.numbers.tolist()

    def __repr__(self):
        return f"Elsewhere({self.numbers})"


def _run(func, args, kwargs):
    if func.overloadpacket is aten.to:  # Under inference mode it arrives in many spellings.
        with _Operators():
            return func.decompose(*args, **kwargs)
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    there = any(isinstance(t, Elsewhere) for t in tensors)
    if there and func.overloadpacket is not aten.copy_:
        operands = [args[0], *args[2:3]] if func.overloadpacket in INDEXING else tensors
        if any(t.dim() and not isinstance(t, Elsewhere) for t in operands):
            raise RuntimeError(f"{func} was given tensors on two devices.")
    if (device := kwargs.get("device")) is not None:
        there = device.type == DEVICE
    if there and kwargs.get("generator") is not None:
        raise RuntimeError(f"{func} was given a generator of another device.")
    plain, options = tree_map(lambda t: getattr(t, "numbers", t), (args, kwargs))
    result = func(*plain, **options | ({"device": torch.device("cpu")} if device else {}))
    given = {id(getattr(t, "numbers", t)): t for t in tensors}

    def placed(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given.get(id(value), Elsewhere(value) if there else value)

    return tree_map(placed, result)


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """Torch would drop the numbers that these are given."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and isinstance(args[0], Elsewhere):
            return Elsewhere(args[0].numbers.new_tensor(*args[1:], **kwargs))
        if func in MATMUL and args[0].is_meta and args[0].dim() == 1 < args[1].dim():
            return func(args[0][None], args[1]).squeeze(-2)  # Torch would reshape it in place.
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == DEVICE:
            return func(*args, **kwargs | {"device": None}).to(DEVICE)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(i) if isinstance(i, list) and i else i for i in index)
            value = [
                v if torch.is_tensor(v) else torch.tensor(v, dtype=args[0].dtype) for v in args[2:]
            ]
            return func(args[0], index, *value)
        return func(*args, **kwargs)


@contextmanager
def other_device():
    with _Constructors(), _Operators():
        yield DEVICE
