"""What each node of an FX graph does, found by running the graph on fake tensors."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from attnreg._errors import CaptureError

aten = torch.ops.aten

_ALLOCATIONS = {
    aten.empty,
    aten.empty_like,
    aten.empty_permuted,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}


class Cost(enum.IntEnum):
    """The most that a node asks of the device."""

    NOTHING = 0
    """It makes a view, or works on the host."""
    MEMORY = 1
    KERNEL = 2


@dataclass
class Effect:
    """What one node does.

    Attributes:
        value: Its result, with fake tensors.
        writes: The storages that it changes.
        foreign: Whether it runs operators from outside ATen, which may do more than they declare.
    """

    value: Any = None
    cost: Cost = Cost.NOTHING
    writes: set[torch.UntypedStorage] = field(default_factory=set)
    foreign: bool = False


def effect(node: fx.Node) -> Effect:
    """What `find_effects` noted on the node."""
    found: Effect = node.meta["attnreg"]
    return found


def storages(value: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)}


def find_effects(module: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
    """Note each node's `Effect` on it. Nothing is computed, and no input is changed."""
    fake_mode = detect_fake_mode(example_inputs) or FakeTensorMode(allow_non_fake_inputs=True)
    interpreter = _Interpreter(module, fake_mode)
    inputs = interpreter.fake(example_inputs)
    with fake_mode, enable_python_dispatcher():
        interpreter.run(*inputs)


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, fake_mode: FakeTensorMode) -> None:
        super().__init__(module)
        self._fake_mode = fake_mode

    def fake(self, value: Any) -> Any:
        return tree_map_only(torch.Tensor, self._fake_mode.from_tensor, value)

    def run_node(self, node: fx.Node) -> Any:
        found = node.meta["attnreg"] = Effect()
        if node.op == "get_attr":
            found.value = self.fake(super().run_node(node))
        else:
            before = self._layouts(node)
            with _Observer(found):
                found.value = super().run_node(node)
            if found.writes and self._layouts(node) != before:
                raise CaptureError(f"{node.name} changes a tensor's shape or strides in place")
        return found.value

    def _layouts(self, node: fx.Node) -> list[tuple[Any, ...]]:
        values = [self.env[source] for source in node.all_input_nodes]
        return [(v.shape, v.stride()) for v in values if isinstance(v, torch.Tensor)]


class _Observer(TorchDispatchMode):
    """Judges by operators and storages, since `reshape` or `to` may or may not copy."""

    supports_higher_order_operators = True

    def __init__(self, found: Effect) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._found = found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, found = kwargs or {}, self._found
        result = func(*args, **kwargs)
        if func.namespace == "prim":
            return result
        writes, inputs, results = (
            _writes(func, args, kwargs),
            storages((args, kwargs)),
            storages(result),
        )
        found.writes |= writes
        found.foreign |= func.namespace != "aten"
        is_free = results <= inputs if results else not inputs  # a view, or a check on sizes
        if getattr(func, "overloadpacket", None) in _ALLOCATIONS:
            found.cost = max(found.cost, Cost.MEMORY)
        elif writes or found.foreign or not is_free:
            found.cost = Cost.KERNEL
        return result


def _writes(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> set[torch.UntypedStorage]:
    if not isinstance(func, torch._ops.OpOverload):
        return storages((args, kwargs))  # such as a Triton kernel, which has no schema
    declared = func._schema.arguments
    given = {**{each.name: arg for each, arg in zip(declared, args, strict=False)}, **kwargs}
    written = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
    return storages([given.get(name) for name in written])
