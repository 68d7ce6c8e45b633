"""A drafter's loop: dependent passes of one token a request, replayed as one graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten

from attnreg._errors import ConfigError
from attnreg._forward.ops import per_request
from attnreg._forward.tape import Rows
from attnreg._graphs.capture import Capture
from attnreg._graphs.dispatch import GraphKey
from attnreg._runner.model import Captured, Model
from attnreg._runner.outputs import Outputs, Result
from attnreg._runner.prepared import PreparedStep
from attnreg._specs.config import MAX_SPECULATIVE_TOKENS
from attnreg._specs.validate import check_count, check_strings


@dataclass(frozen=True)
class Loop:
    """Declares the passes that `Runner.run_loop` makes, each of one token for each request.

    Attributes:
        passes: How many.
        feeds: Names of inputs. The forward function returns a dict, whose entries of these names
            are the next pass's inputs. Its other inputs stay as they were given.
    """

    passes: int
    feeds: Sequence[str]

    def __post_init__(self) -> None:
        passes = check_count("passes", self.passes, most=1 + MAX_SPECULATIVE_TOKENS)
        object.__setattr__(self, "passes", passes)
        object.__setattr__(self, "feeds", check_strings("feeds", self.feeds))


class LoopCapture:
    """Captures a model's loop for each key that a batch of single tokens may be dispatched to."""

    def __init__(self, loop: Loop, model: Model) -> None:
        self._loop, self._model, self._config = loop, model, model.runtime.plan.config
        self._results: dict[object, torch.Tensor] = {}
        if unknown := [name for name in loop.feeds if name not in model.inputs.declared]:
            raise ConfigError(
                f"the loop feeds {unknown}; the inputs are {[*model.inputs.declared]}"
            )

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._results.values())

    def warm_up(self) -> None:
        """Check the model's result, and allocate the buffers that hold all passes'."""
        model, rows = self._model, Rows(self._config.query_len, 1)
        for variant in (None, *self._config.variants):
            with model.dummy_step(rows, variant) as arguments:
                fixed = [name for name in model.inputs.declared if name not in self._loop.feeds]
                versions = [arguments[name]._version for name in fixed]
                result = model.forward(**arguments)
                if versions != [arguments[name]._version for name in fixed]:
                    raise ConfigError(
                        f"the forward function writes to one of {fixed}, which the loop does not "
                        "feed, so a later pass would not find it as it was given"
                    )
                self._check(result)
                self._feed(self._keep(result, 0, 1), 0, arguments, self._is_real(1))

    def fits(self, key: GraphKey) -> bool:
        """Whether a loop may have this key, and a graph can hold all that its passes do."""
        config, runtime = self._config, self._model.runtime
        smaller = [size for size in runtime.plan.ragged_sizes if size < key.tokens]
        is_reached = key.ragged and max(smaller, default=0) < config.max_seqs
        is_reached = is_reached or (key.decode and config.query_len == 1)
        return is_reached and runtime._next_pass_in_graph(key) is not None

    def capture(self, key: GraphKey) -> Captured:
        """Call it after the capture of the key's single pass, which has built the kernels."""
        model, runtime, passes = self._model, self._model.runtime, self._loop.passes
        step = runtime.prepare_capture(key)
        code, requests = model.code_for(step), step.padded_requests
        runtime._load(step, model.inputs.no_values)
        next_pass, load = runtime._next_pass_in_graph(key), runtime._load_in_graph(key)
        with Capture(
            runtime.driver, piecewise=False, stitched=code is not model.forward
        ) as capture:
            for index, derive in enumerate([load, *[next_pass] * (passes - 1)]):
                if derive:
                    derive()
                if not index:
                    is_real = self._is_real(requests)
                with runtime.forward(step):
                    arguments = model.arguments(step)
                    kept = self._keep(code(**arguments), index, requests)
                    if index < passes - 1:
                        self._feed(kept, index, arguments, is_real)
                    else:
                        marked = tree_map_only(torch.Tensor, per_request, kept)
                        result = Result(marked, Rows(step.padded_tokens, requests))
        return Captured(capture.program, result, capture.buffers, load is not None, passes - 1)

    def _check(self, result: object) -> None:
        for name in self._loop.feeds:
            wanted = self._model.inputs.declared[name]
            found = result.get(name) if isinstance(result, Mapping) else None
            if not isinstance(found, torch.Tensor):
                raise ConfigError(
                    f"the loop feeds {name!r}, so the forward function must return a dict that "
                    "has a tensor of that name"
                )
            if (found.dtype, found.shape[1:]) != (wanted.dtype, wanted.shape):
                raise ConfigError(
                    f"the loop feeds {name!r}, whose rows are {wanted.dtype} of shape "
                    f"{wanted.shape}; the result's are {found.dtype} of {tuple(found.shape[1:])}"
                )

    def _keep(self, result: Any, index: int, requests: int) -> Any:
        """Store one pass's result. Returns all passes', as `[requests, passes, ...]`."""
        leaves, structure = tree_flatten(result)
        for place, leaf in enumerate(leaves):
            if leaf is None:
                continue
            shape = (self._config.max_seqs, self._loop.passes, *leaf.shape[1:])
            if (kind := (place, shape, leaf.dtype)) not in self._results:
                with torch.inference_mode(False):
                    self._results[kind] = leaf.new_empty(shape)
                self._model.outputs.addresses.add(self._results[kind].data_ptr())
            leaves[place] = rows = self._results[kind][:requests]
            rows[:, index] = leaf[:requests]  # with one token each, requests' rows are tokens'
        return tree_unflatten(leaves, structure)

    def _feed(
        self, kept: Any, index: int, arguments: Mapping[str, Any], is_real: torch.Tensor
    ) -> None:
        for name in self._loop.feeds:
            rows = arguments[name][: len(is_real)]
            # The buffer's padding rows hold their padding, and keep it.
            torch.where(
                is_real.view(-1, *[1] * (rows.dim() - 1)), kept[name][:, index], rows, out=rows
            )

    def _is_real(self, requests: int) -> torch.Tensor:
        counts = self._model.runtime._builder.buffers.counts
        return torch.arange(requests, device=counts.device) < counts[:1]


def run_one_by_one(
    loop: Loop,
    step: PreparedStep,
    inputs: Mapping[str, Any],
    outputs: Outputs,
    run: Callable[[PreparedStep, Mapping[str, Any]], Any],
) -> Any:
    """Where a loop has no graph of its own, each pass is a step. None of them waits for another."""
    drafts, results = step._batch.drafts, []
    assert drafts
    inputs = {name: outputs.protected(value) for name, value in inputs.items()}
    for index in range(loop.passes):
        batch = step._batch
        if index:
            batch = replace(batch, drafts=replace(drafts, advance=index), has_context=True)
        result = run(replace(step, _batch=batch), inputs)
        results.append(tree_map_only(torch.Tensor, torch.clone, result))
        inputs = {**inputs, **{name: results[-1][name] for name in loop.feeds}}
    return tree_map(lambda *each: None if each[0] is None else torch.stack(each, 1), *results)
