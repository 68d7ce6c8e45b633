"""One trace of a forward function, which is then called without Dynamo."""

import contextlib
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
import torch.fx.experimental._config as shape_config
from torch import fx
from torch._guards import TracingContext
from torch.utils._pytree import tree_flatten, tree_unflatten

from attnreg._compile.partition import SplitOps, partition
from attnreg._compile.stitch import PieceCompiler, stitch
from attnreg._errors import CaptureError
from attnreg._forward.context import ForwardContext, current_context
from attnreg._forward.ops import per_request
from attnreg._forward.tape import TAPE, Call, Rows

_NOT_THE_MODEL = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
_LAST_TOKENS = "last tokens"


class Trace:
    """A forward function as compiled pieces, for all numbers of rows that its guards admit.

    Dynamo is not asked again, so nothing can recompile. All that it would check on each call is
    fixed by the runner, but for the numbers of tokens and requests.

    Args:
        arguments: The forward function's keywords. Each tensor has a row for each token.
        by_request: The names of those that have a row for each request instead.
        calls: What it calls through `eagerly`.
        symbolic: Make even a count of one a symbol, and not a constant.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        arguments: Mapping[str, Any],
        by_request: Collection[str],
        calls: Sequence[Call],
        split_ops: SplitOps,
        compiler: PieceCompiler,
        symbolic: bool,
    ) -> None:
        self._calls = calls  # the graph has only their handles
        given = {**arguments, _LAST_TOKENS: _last_tokens()}
        tensors = {
            k: _dynamic(v, symbolic) for k, v in given.items() if isinstance(v, torch.Tensor)
        }
        requests = {name: tensors[name] for name in (_LAST_TOKENS, *by_request)}
        tokens = {name: tensor for name, tensor in tensors.items() if name not in requests}
        others = {name: value for name, value in arguments.items() if name not in tensors}
        self._one_token_only = len(tensors["positions"]) == 1
        backend = _Backend(split_ops, compiler)
        # Dynamo would otherwise take the count to be at least 2, and leave no guard to say so.
        any_count = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
        with any_count, TAPE.playing(calls), backend, _fresh(_entry) as entry:
            traced = torch.compile(entry, backend=backend, fullgraph=True, dynamic=False)
            self._adopt(backend, tensors, traced(forward, tokens, requests, others))

    def _adopt(self, backend: "_Backend", tensors: Mapping[str, Any], result: Any) -> None:
        """Work out what Dynamo's own code passed to the graph, and what it made of the outputs."""
        if backend.module is None:
            raise CaptureError("torch.compile is switched off")
        self._run, self._arguments = backend.module.forward, list(backend.arguments)
        self._counts = backend.counts
        names = {id(tensor): name for name, tensor in tensors.items()}
        self._inputs = {at: names[id(a)] for at, a in enumerate(self._arguments) if id(a) in names}
        leaves, self._structure = tree_flatten(result)
        places = names | {id(output): at for at, output in enumerate(backend.outputs)}
        self._leaves = [places.get(id(leaf)) for leaf in leaves]
        if any(id(leaf) not in places for leaf in leaves if leaf is not None):
            raise CaptureError("it returns something that is not computed from its inputs")
        marked = set(map(id, TAPE.per_request))
        self._marked = [places[id(leaf)] for leaf in leaves if id(leaf) in marked]
        shapes = backend.shapes
        self._guards = [(guard.expr, guard.sloc) for guard in shapes.guards]
        self._ranges = dict(shapes.var_to_range)
        self._axes = {symbol: _axis(shapes, symbol) for symbol in self._ranges}

    def misfit(self, rows: Rows) -> str | None:
        """Why the compiled code is not valid for these numbers of rows; `None` if it is."""
        if self._one_token_only and rows.tokens != 1:
            return "the trace assumes one token"
        for condition, where in self._guards:
            if not condition.subs({each: getattr(rows, axis) for each, axis in self._axes.items()}):
                condition = condition.subs(self._axes)
                return f"the trace assumes {condition} at {where.maybe_user_loc or where}"
        for symbol, bounds in self._ranges.items():
            if not bounds.lower <= getattr(rows, axis := self._axes[symbol]) <= bounds.upper:
                return f"the trace assumes {bounds.lower} to {bounds.upper} {axis}"
        return None

    def __call__(self, **arguments: Any) -> Any:
        given, arguments[_LAST_TOKENS] = self._arguments.copy(), _last_tokens()
        for at, axis in self._counts.items():
            given[at] = len(arguments["positions" if axis == "tokens" else _LAST_TOKENS])
        for at, name in self._inputs.items():
            given[at] = arguments[name]
        found: dict[Any, Any] = {None: None, **arguments}
        found.update(enumerate(self._run(*given)))
        for place in self._marked:
            per_request(found[place])
        return tree_unflatten([found[place] for place in self._leaves], self._structure)


class _Backend:
    """The `torch.compile` backend. Dynamo keeps it for good, so it empties itself on exit."""

    module: fx.GraphModule | None = None

    def __init__(self, split_ops: SplitOps, compiler: PieceCompiler) -> None:
        self._split_ops, self._compiler = split_ops, compiler

    def __call__(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        _refuse_host_reads(graph)
        fake_mode: Any = TracingContext.get().fake_mode
        self.shapes = fake_mode.shape_env
        self.counts = {
            at: _axis(self.shapes, value.node._expr)
            for at, value in enumerate(inputs)
            if isinstance(value, torch.SymInt)
        }
        parts = partition(graph, inputs, split_ops=self._split_ops)
        with _cached_under(self.shapes.guards):
            self.module = stitch(parts, self._compiler)
        return self._run

    def _run(self, *arguments: Any) -> Any:
        assert self.module is not None
        self.arguments, self.outputs = arguments, self.module.forward(*arguments)
        return self.outputs

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        vars(self).clear()


@contextlib.contextmanager
def _cached_under(guards: Sequence[Any]) -> Iterator[None]:
    """Key Inductor's graph caches by the guards, since a hit brings back those it was saved with.

    `cache_key_tag` would not do. It also keys each kernel's tuning, and compile workers do not see
    it, so a warm start, which loads kernels before any worker is up, would tune them all again.
    """
    settings: Any = torch._inductor.config
    # This setting gives functions a cache key. No function has our name, so only the key counts.
    ours = {"attnreg guards": str([guard.expr for guard in guards])}
    keys = settings.unsafe_marked_cacheable_functions | ours
    with settings.patch(unsafe_marked_cacheable_functions=keys):
        yield


def _entry(
    forward: Callable[..., Any],
    by_token: dict[str, Any],
    by_request: dict[str, Any],
    others: dict[str, Any],
) -> Any:
    tokens, requests = _common_rows(by_token), _common_rows(by_request)
    TAPE.last_tokens = by_request[_LAST_TOKENS]
    if TAPE.calls:
        TAPE.tokens, TAPE.requests = tokens, requests
    inputs = {name: tensor for name, tensor in by_request.items() if name != _LAST_TOKENS}
    return forward(**by_token, **inputs, **others)


def _common_rows(tensors: dict[str, Any]) -> Any:
    first, *others = [tensor.shape[0] for tensor in tensors.values()]
    for rows in others:
        torch._check(rows == first)
    return first


def _axis(shapes: Any, symbol: Any) -> str:
    """Which field of `Rows` a symbol stands for, by the argument of `_entry` that brought it."""
    source = repr(shapes.var_to_sources.get(symbol, ())[:1])
    return "requests" if "local_name='by_request'" in source else "tokens"


def _last_tokens() -> torch.Tensor:
    context = current_context()
    assert isinstance(context, ForwardContext)
    return context.last_tokens


@contextlib.contextmanager
def _fresh(function: Any) -> Iterator[FunctionType]:
    """A copy with no past. Dynamo keeps compiled code, and counts recompiles, by code object."""
    copy = FunctionType(function.__code__.replace(), dict(function.__globals__))
    try:
        yield copy
    finally:
        torch._dynamo.reset_code(copy.__code__)  # type: ignore[attr-defined]


def _dynamic(tensor: torch.Tensor, always: bool) -> torch.Tensor:
    tensor = tensor.detach()  # a view's base would get symbols of its own
    if always or len(tensor) > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def _refuse_host_reads(graph: fx.GraphModule) -> None:
    for node in graph.graph.nodes:
        if node.meta.get("unbacked_bindings"):
            where = " ".join((node.stack_trace or "").strip().rsplit("File ", 1)[-1].split())
            raise CaptureError(f"a tensor's values are read on the host in {where}")


def why_untraceable(error: BaseException) -> str:
    """The cause in one line, with the model's own line where Dynamo knows it."""
    error = getattr(error, "inner_exception", error)
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    stack: list[traceback.FrameSummary] = getattr(error, "real_stack", None) or []
    frames = [frame for frame in stack if not frame.filename.startswith(_NOT_THE_MODEL)]
    if not frames:
        return cause
    return f"{cause} at {frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})"
