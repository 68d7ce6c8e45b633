"""Splitting an FX graph into pieces that can be captured and pieces that cannot."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from attnreg._compile.effects import Cost, Effect, effect, find_effects, storages
from attnreg._errors import ConfigError
from attnreg._forward.ops import LAYER_OPS
from attnreg._versions import warn_if_untested

Kind: TypeAlias = Literal["graph", "eager", "allocation"]
SplitOps: TypeAlias = Collection[Callable[..., Any]]


class Piece(NamedTuple):
    """One submodule of a partitioned graph.

    Attributes:
        name: Its attribute on the partition's module.
        kind: A `"graph"` launches kernels, and is for compiling and capturing. An `"eager"` piece
            holds split ops, and views. An `"allocation"` only makes buffers, and views: run it
            once for each captured size, outside any graph, and keep its results.
        example_inputs: Fake tensors and sizes, as a compiler takes them.
    """

    name: str
    kind: Kind
    module: fx.GraphModule
    example_inputs: list[Any]


class Partition(NamedTuple):
    """A module that equals the original graph, and the pieces that it calls, in order."""

    module: fx.GraphModule
    pieces: list[Piece]


def partition(
    graph: fx.GraphModule, example_inputs: Sequence[Any], *, split_ops: SplitOps = ()
) -> Partition:
    """Split a graph at attnreg's layers. Call it from a `torch.compile` backend, or on its own.

    Args:
        graph: It is left as it was.
        example_inputs: Real or fake; only their shapes, strides and types are used.
        split_ops: More operators to split at, such as `torch.ops.my.op`.

    Raises:
        ConfigError: One of `split_ops` is not an operator.
        CaptureError: The graph changes a tensor's shape in place, as `unsqueeze_` does.
    """
    names = {*map(operator_name, LAYER_OPS), *check_split_ops(split_ops)}
    warn_if_untested("torch", torch.__version__, "attnreg.partition")
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph.graph, {}))
    module = fx.GraphModule(graph, copy)
    find_effects(module, example_inputs)
    _unify_names(copy)
    _drop_dead_work(copy)

    runs = _settle(_runs(copy, lambda node: operator_name(node.target) in names))
    places = {node: index for index, run in enumerate(runs) for node in run.nodes}
    for node in places:
        copy.output_node().prepend(node)
    places[copy.output_node()] = len(runs) - 1
    _remake_views(copy, places)
    _unpack_tuples(copy, places)

    split = split_module(module, module, places.__getitem__, keep_original_order=True)
    kinds = {f"submod_{index}": run.kind for index, run in enumerate(runs)}
    pieces = []
    for call in split.graph.find_nodes(op="call_module"):
        piece = split.get_submodule(name := call.target)
        assert isinstance(piece, fx.GraphModule)
        inputs = [effect(node).value for node in piece.graph.find_nodes(op="placeholder")]
        pieces.append(Piece(name, kinds[name], piece, inputs))
    return Partition(split, pieces)


def operator_name(target: object) -> str | None:
    """`"namespace::name"`, which all of an operator's overloads share; `None` for other things."""
    target = getattr(target, "_opoverload", target)  # what `torch.library.custom_op` returns
    return getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", None)


def check_split_ops(split_ops: SplitOps) -> set[str | None]:
    """Tracing sees through a plain function, so listing one would split nothing."""
    if not isinstance(split_ops, Collection) or not all(map(operator_name, split_ops)):
        raise ConfigError(f"split_ops must be a list of torch.ops operators, not {split_ops!r}")
    return set(map(operator_name, split_ops))


@dataclass
class _Run:
    kind: Kind
    nodes: list[fx.Node]


def _unify_names(graph: fx.Graph) -> None:
    """Give each tensor one name, however often it is written to or unpacked."""
    for node in graph.nodes:
        found, source = effect(node), _tuple_of(node)
        if source and (first := _item(source, found.value)) and first is not node:
            node.replace_all_uses_with(first)
        for source in node.all_input_nodes if found.writes else ():
            if effect(source).value is found.value:
                node.replace_all_uses_with(source)


def _drop_dead_work(graph: fx.Graph) -> None:
    """A compiler would drop it too, and might leave an empty graph."""
    for node in reversed(graph.nodes):
        found = effect(node)
        is_needed = node.users or found.writes or found.foreign
        if _is_call(node) and storages(found.value) and not is_needed:
            graph.erase_node(node)


def _runs(graph: fx.Graph, is_split: Callable[[fx.Node], bool]) -> list[_Run]:
    """Each split op, and each stretch of other nodes. A tuple's items stay with it."""
    runs: list[_Run] = []
    run_of: dict[fx.Node, _Run] = {}
    for node in filter(_is_call, graph.nodes):
        if (source := _tuple_of(node)) in run_of:
            run = run_of[source]
        elif not is_split(node) and runs and runs[-1].kind == "graph":
            run = runs[-1]
        else:
            runs.append(run := _Run("eager" if is_split(node) else "graph", []))
        run.nodes.append(node)
        run_of[node] = run
    return runs


def _settle(runs: list[_Run]) -> list[_Run]:
    """Find a place for each stretch that launches no kernel, and would be an empty graph."""
    settled: list[_Run] = []
    for run in runs:
        if run.kind == "graph" and _cost(run) < Cost.KERNEL:
            _hoist_allocations(run, settled)
            run.kind = "allocation" if _cost(run) is Cost.MEMORY else "eager"
        if settled and run.kind == settled[-1].kind == "eager":
            settled[-1].nodes += run.nodes
        elif run.nodes:
            settled.append(run)
    return settled


def _hoist_allocations(run: _Run, earlier: list[_Run]) -> None:
    """Move allocations, and the views and sizes that they need, into the last graph before."""
    graphs = [index for index, each in enumerate(earlier) if each.kind == "graph"]
    if not graphs:
        return
    too_late = {node for each in earlier[graphs[-1] + 1 :] for node in each.nodes}
    for node in run.nodes:
        if too_late.intersection(node.all_input_nodes):
            too_late.add(node)
    moved: set[fx.Node] = set()
    for node in reversed(run.nodes):
        if node not in too_late and (effect(node).cost or moved.intersection(node.users)):
            moved.add(node)
    for node in run.nodes:
        if _tuple_of(node) in moved:
            moved.add(node)
    earlier[graphs[-1]].nodes += [node for node in run.nodes if node in moved]
    run.nodes = [node for node in run.nodes if node not in moved]


def _remake_views(graph: fx.Graph, places: dict[fx.Node, int]) -> None:
    """Pass only whole tensors between pieces, and make each view where it is used.

    A compiler may return a view as a copy. That costs a kernel, and later writes would miss it.
    """
    for node in reversed(list(places)):
        source = _tuple_of(node) or node
        if not (_is_call(source) and storages(effect(node).value)) or effect(source).cost:
            continue
        for place in sorted({places[user] for user in node.users} - {places[node]}):
            users = [user for user in node.users if places[user] == place]
            with graph.inserting_before(min(users)):
                places[again := graph.node_copy(node)] = place
            for user in users:
                user.replace_input_with(node, again)
        if not node.users:
            del places[node]
            graph.erase_node(node)


def _unpack_tuples(graph: fx.Graph, places: dict[fx.Node, int]) -> None:
    """Pass a tuple to other pieces item by item: a compiled piece takes only tensors and sizes."""
    for node in (pending := list(places)):
        value = effect(node).value
        others = [user for user in node.users if places[user] != places[node]]
        if not (others and isinstance(value, tuple | list)):
            continue
        items = [_item(node, item) or _new_item(node, at) for at, item in enumerate(value)]
        places.update(dict.fromkeys(items, places[node]))
        pending += items
        for user in others:
            _replace(user, node, items if isinstance(value, list) else tuple(items))


def _item(source: fx.Node, value: Any) -> fx.Node | None:
    """The first node that takes the tensor `value` out of the tuple `source`."""
    takers = [user for user in source.users if _tuple_of(user) and effect(user).value is value]
    return min(takers, default=None) if storages(value) else None


def _new_item(source: fx.Node, index: int) -> fx.Node:
    with source.graph.inserting_after(source):
        node = source.graph.call_function(operator.getitem, (source, index))
    node.meta["attnreg"] = Effect(effect(source).value[index])
    if "example_value" in source.meta:
        node.meta["example_value"] = source.meta["example_value"][index]
    return node


def _replace(user: fx.Node, old: fx.Node, new: Any) -> None:
    user.args, user.kwargs = fx.map_arg(
        (user.args, user.kwargs), lambda node: new if node is old else node
    )


def _cost(run: _Run) -> Cost:
    return max((effect(node).cost for node in run.nodes), default=Cost.NOTHING)


def _is_call(node: fx.Node) -> bool:
    return node.op.startswith("call_")


def _tuple_of(node: fx.Node) -> fx.Node | None:
    """The tuple that `node` takes an item of, if that is what it does."""
    source = node.args[0] if node.target in (operator.getitem, getattr) else None
    if isinstance(source, fx.Node) and isinstance(effect(source).value, tuple | list):
        return source
    return None
