"""Finding the tensors that a forward function's graphs hold the addresses of."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from attnreg._contract.backend import Mixer
from attnreg._contract.driver import Driver
from attnreg._forward.context import NoCache, set_forward_context
from attnreg._graphs.capture import Capture, outside_capture
from attnreg._graphs.tensors import tensors_in

# A graph holds no address of a tensor that is asked only these.
_DESCRIPTIONS = [getattr(torch.Tensor, name).__get__ for name in ("dtype", "device")]


class Survey(TorchFunctionMode):
    """Notes each tensor that eager passes read and did not make. It keeps none alive.

    Args:
        mixers: Those that run inside graphs, each with a state for one request.

    Attributes:
        modules: By id, those that the model's code had at hand when it read a weight.
    """

    def __init__(
        self, driver: Driver, mixers: Mapping[int, tuple[Mixer, Sequence[torch.Tensor]]]
    ) -> None:
        super().__init__()
        self._driver, self._mixers = driver, mixers
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], bool]] = {}
        self._is_in_graph = True
        self.modules: dict[int, nn.Module] = {}
        self.note([state for _, state in mixers.values()], is_weight=False)

    @property
    def weights(self) -> list[torch.Tensor]:
        found = (get() for get, is_weight in self._seen.values() if is_weight)
        return [tensor for tensor in found if tensor is not None]

    def run(self, forward: Callable[..., Any], arguments: Mapping[str, Any], requests: int) -> None:
        """One pass, in which no backend runs."""
        self.note(dict(arguments), is_weight=False)
        context, capture = _MixersOnly(requests, self._mixers), _NoGraphs(self._driver, self)
        with torch.inference_mode(), set_forward_context(context), _uncompiled(), capture, self:
            forward(**arguments)

    def note(self, values: object, is_weight: bool) -> None:
        for tensor in tensors_in(values):
            if (known := self._seen.get(id(tensor))) is None or known[0]() is not tensor:
                self._seen[id(tensor)] = weakref.ref(tensor), is_weight
                if is_weight:
                    self._note_modules()

    def _note_modules(self) -> None:
        """Read them off the stack: a global hook would miss `forward`, and reach other threads."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not Survey.run.__code__:
            found = (each for each in frame.f_locals.values() if issubclass(type(each), nn.Module))
            self.modules.update((id(module), module) for module in found)
            frame = frame.f_back

    @contextlib.contextmanager
    def between_graphs(self) -> Iterator[None]:
        """Code that runs again at each step finds its own tensors."""
        self._is_in_graph = False
        with outside_capture():
            yield
        self._is_in_graph = True

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._is_in_graph and func not in _DESCRIPTIONS:
            self.note((args, kwargs), is_weight=True)
        result = func(*args, **kwargs or {})
        if self._is_in_graph:
            self.note(result, is_weight=False)
        return result


class _NoGraphs(Capture):
    """Stands where a capture would, to see which calls that would leave out of its graphs."""

    def __init__(self, driver: Driver, survey: Survey) -> None:
        super().__init__(driver, piecewise=True, stitched=True)
        self._survey = survey

    def eager(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._survey.note(tree_leaves((args, kwargs)), is_weight=True)
        with self._survey.between_graphs():
            results = function(*args, **kwargs)
        self._survey.note(tree_leaves(results), is_weight=False)
        return results

    def layer(self, function: Callable[..., None], out: torch.Tensor, *args: Any) -> None:
        self._survey.note(args, is_weight=True)
        function(out.zero_(), *args)


class _MixersOnly(NoCache):
    def __init__(
        self, requests: int, mixers: Mapping[int, tuple[Mixer, Sequence[torch.Tensor]]]
    ) -> None:
        super().__init__(requests)
        self._mixers = mixers

    def mix(self, *args: Any) -> None:
        layer, hidden, _ = args
        if layer in self._mixers:
            mixer, state = self._mixers[layer]
            mixer(hidden[None, :1], state)


def _uncompiled() -> contextlib.AbstractContextManager[object]:
    """The model's own `torch.compile` would hide its operators. Importing Dynamo takes seconds."""
    is_in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_in_use else contextlib.nullcontext()
