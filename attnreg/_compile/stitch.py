"""Compiling a partition's pieces, and tying them to whichever capture is in progress."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

from attnreg._compile.effects import Cost, effect, storages
from attnreg._compile.partition import Partition, Piece, operator_name
from attnreg._errors import CaptureError
from attnreg._forward.ops import LAYER_OPS
from attnreg._graphs.capture import current_capture, piecewise_capture
from attnreg._graphs.drivers.watch import opaque

PieceCompiler: TypeAlias = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]
"""Takes a graph and example inputs, as a `torch.compile` backend does."""


def inductor(module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    import torch._inductor

    # Whatever the global settings say, graphs are the runner's, and the next piece trusts strides.
    options: dict[str, object] = {"triton.cudagraphs": False, "keep_output_stride": True}
    tensors = [each for each in example_inputs if isinstance(each, torch.Tensor)]
    is_static = all(type(size) is int for tensor in tensors for size in tensor.shape)
    if is_static and any(tensor.is_cuda for tensor in tensors):
        # For one token this turns matrix products into reductions that fuse with their neighbours.
        options["coordinate_descent_tuning"] = True
        # A norm before such a product would be redone for every row of the weight, at up to half
        # the product's time again.
        options["realize_reads_threshold"] = 1
        # Bundled kernels are saved before they are tuned, and torch 2.11 would tune them again.
        options["bundle_triton_into_fx_graph_cache"] = False
        # The descent tries smaller blocks too. On a warm start this would race one against the
        # tuned choice, and save the winner as untuned, for the next start to tune again.
        options["dynamic_scale_rblock"] = False
    compiled: Callable[..., Any] = torch._inductor.compile(module, example_inputs, options)
    return compiled


def stitch(parts: Partition, compiler: PieceCompiler) -> fx.GraphModule:
    """The partition's module, changed in place to run compiled pieces. Equal ones compile once."""
    compiled: dict[Hashable, Callable[..., Any]] = {}
    for piece in parts.pieces:
        if piece.kind == "graph":
            module = _anonymous(piece.module)
            targets = [node.target for node in module.graph.nodes]
            key = (module.code, _signature(piece.example_inputs), *targets, *module.children())
            if key not in compiled:
                compiled[key] = compiler(module, piece.example_inputs)
            single = isinstance(piece.module.graph.output_node().args[0], fx.Node)
            run: Callable[..., Any] = functools.partial(_launch, compiled[key], single)
        else:
            run = _between_graphs(piece)
        delattr(parts.module, piece.name)
        setattr(parts.module, piece.name, run)
    return parts.module


def _anonymous(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that returns a tuple, and whose names do not say which layer it came from."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for index, node in enumerate(module.graph.nodes):
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "output":
            graph.output(args if isinstance(args[0], fx.Node) else args[0])
        else:
            name = f"v{index}"
            target = name if node.op == "placeholder" else node.target
            copies[node] = graph.create_node(node.op, target, args, kwargs, name)
            # The compiler's cache declines a graph whose nodes have no values.
            copies[node].meta["example_value"] = effect(node).value
    return fx.GraphModule(module, graph)


def _signature(inputs: Sequence[Any]) -> str:
    """All that a compiler may assume of its inputs, including which of them share memory."""
    memories: dict[torch.UntypedStorage, int] = {}

    def describe(value: Any) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        memory = memories.setdefault(value.untyped_storage(), len(memories))
        layout = (value.shape, value.stride(), value.storage_offset())
        return type(value), value.dtype, value.device, layout, memory

    return repr([describe(value) for value in inputs])


def _launch(compiled: Callable[..., Any], single: bool, *args: Any) -> Any:
    if capture := current_capture():
        capture.resume()
    results = opaque(compiled, *args)
    return results[0] if single else results


def _between_graphs(piece: Piece) -> Callable[..., Any]:
    """Have the capture note each split op and buffer. Views of them need no replay."""
    graph = piece.module.graph
    layers = {operator_name(op): function for op, function in LAYER_OPS.items()}
    for node in [node for node in graph.nodes if node.op.startswith("call_")]:
        found = effect(node)
        if function := layers.get(operator_name(node.target)):
            node.target = function
        elif found.cost is Cost.KERNEL:
            node.target = _kept_out(node.target)
        elif found.cost is Cost.MEMORY:
            _pass_through(node, _keep)
        elif isinstance(found.value, torch.Tensor):
            viewed = storages(found.value)
            sources = [n for n in node.all_input_nodes if viewed <= storages(effect(n).value)]
            _pass_through(node, _check_view, sources)
    piece.module.recompile()
    return piece.module.forward


def _pass_through(node: fx.Node, function: Callable[..., Any], *more: Any) -> None:
    with node.graph.inserting_after(node):
        call = node.graph.call_function(function)
    node.replace_all_uses_with(call)
    call.args, call.meta = (node, *more), node.meta


def _kept_out(op: Callable[..., Any]) -> Callable[..., Any]:
    def split_op(*args: Any, **kwargs: Any) -> Any:
        capture = piecewise_capture()
        return capture.eager(op, *args, **kwargs) if capture else op(*args, **kwargs)

    return split_op


def _keep(buffer: torch.Tensor) -> torch.Tensor:
    capture = piecewise_capture()
    return capture.keep(buffer) if capture else buffer


def _check_view(view: torch.Tensor, sources: list[Any]) -> torch.Tensor:
    """With other strides than in the trace, `reshape` may copy, and no replay would copy again."""
    if piecewise_capture() and not storages(view) <= storages(sources):
        raise CaptureError("an operator or a compiled piece returned other strides than it traced")
    return view
