"""Paged attention through FIA's packed (TND) form, which serves decodes and prefills alike."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch_npu

from attnreg import (
    AttentionBackend,
    AttentionCall,
    BackendContext,
    CaptureError,
    ConfigError,
    HostLengths,
    PluginError,
    Step,
    StepError,
)
from attnreg_backends.ascend import DOCUMENTED_HEAD_DIMS, MASK_SIZE
from attnreg_backends.ascend.blocks import Part, fit_one_call, split
from attnreg_backends.ascend.tasks import Arguments, Task, Updater

MAX_CACHE_ELEMENTS = 2**31 - 1
CAUSAL, BAND = 3, 4


@dataclass
class Metadata:
    """One graph's, or one eager step's.

    Attributes:
        lengths: FIA's two host lists, by keyword.
        tasks: The graph's calls, one for each layer.
        parts: Each layer's calls outside a graph.
        slots: The step's, but negative for padding: the scatter skips those, and takes no repeats.
    """

    requests: int
    lengths: Arguments = field(default_factory=dict)
    tasks: list[Task] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    table: torch.Tensor = field(init=False)
    slots: torch.Tensor = field(init=False)
    is_real: torch.Tensor = field(init=False)


class FiaBackend(AttentionBackend[Metadata]):
    """Takes its lengths from the step's host copy, so no layer reads from the device."""

    clears_padding = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        spec, device = self.spec, context.driver.device
        dtype = getattr(torch, context.config.dtype)
        hidden = torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8, device=device).triu(1)
        window = {"pre_tokens": spec.window - 1, "next_tokens": 0} if spec.window else {}
        self._options = {
            "input_layout": "TND",
            "num_heads": spec.num_heads,
            "num_key_value_heads": spec.num_kv_heads,
            "scale": spec.softmax_scale,
            "block_size": context.page_size,
            "atten_mask": hidden,
            "sparse_mode": BAND if spec.window else CAUSAL,
            **window,
        }
        # Tasks keep their tensors alive. Sharing these spares a pair for each layer and size.
        shape = torch.Size((2, context.config.decode_tokens, spec.num_heads, spec.head_dim))
        self._query, self._output = context.workspace.view(dtype)[: shape.numel()].view(shape)
        self._unused_lse = torch.empty(1, dtype=dtype, device=device)
        self._zero = torch.zeros((), dtype=dtype, device=device)
        self._workspace: torch.Tensor | None = None
        self._updater = Updater()
        if spec.head_dim not in DOCUMENTED_HEAD_DIMS:
            self._try_head_size()

    def allocate(self, step: Step) -> Metadata:
        return Metadata(step.shape.requests)

    def fill(self, metadata: Metadata, step: Step) -> None:
        starts, seq_lens = step.host.query_starts, step.host.seq_lens
        _check_lengths("seq_lens", seq_lens, metadata.requests)
        _check_lengths("query_starts", starts, metadata.requests + 1)
        if self.spec.window:
            seq_lens = seq_lens - self._pages_behind(step.host) * self.context.page_size
        metadata.lengths = {
            "actual_seq_lengths": starts[1:].tolist(),
            "actual_seq_lengths_kv": seq_lens.tolist(),
        }
        metadata.parts = []

    def replay(self, metadata: Metadata, step: Step) -> None:
        self.fill(metadata, step)
        if metadata.tasks:
            capacity = len(metadata.tasks[0].arguments["key"])
            metadata.lengths = fit_one_call(metadata.lengths, step.num_requests, capacity)
        self._updater.update(metadata.tasks, metadata.lengths)

    def derive(self, metadata: Metadata, step: Step) -> None:
        shape, device = step.shape, step.device
        if torch_npu.npu.is_current_stream_capturing():
            if not shape.captured:
                raise CaptureError("a graph would freeze the lengths of this eager step")
            metadata.tasks.clear()  # those of any graph that this one replaces
        is_real = torch.arange(shape.tokens, device=device.counts.device) < device.counts[1:]
        width = -(-shape.max_seq_len // self.context.page_size)
        metadata.table = step.dense_page_table(width, from_window=True)
        metadata.slots = step.slot_mapping.masked_fill(~is_real, -1)
        metadata.is_real = is_real.view(-1, 1, 1)

    def write(self, metadata: Metadata, step: Step, call: AttentionCall) -> None:
        cache = call.cache
        if cache.keys.numel() > MAX_CACHE_ELEMENTS:
            most = MAX_CACHE_ELEMENTS // cache.keys[0].numel()
            raise ConfigError(
                f"FIA takes at most {most:,} pages of this shape a layer, not {len(cache.keys):,}"
            )
        key, value = call.key.contiguous(), call.value.contiguous()
        torch_npu.npu_scatter_pa_kv_cache(
            key, value, cache.keys, cache.values, metadata.slots, cache_mode="Norm"
        )

    def attend(self, metadata: Metadata, step: Step, call: AttentionCall) -> None:
        arguments = {
            # FIA would read a four-dimensional cache as having its heads before its tokens.
            "key": call.cache.keys.flatten(2),
            "value": call.cache.values.flatten(2),
            "block_table": metadata.table,
            **self._options,
        }
        capacity = len(call.cache.keys)
        if torch_npu.npu.is_current_stream_capturing():
            metadata.lengths = fit_one_call(metadata.lengths, step.num_requests, capacity)
            output = self._capture_task(metadata, call.query, arguments)
            torch.where(metadata.is_real, output, self._zero, out=call.out)
            return
        metadata.parts = metadata.parts or split(metadata.lengths, capacity)
        for requests, rows, lengths in metadata.parts:
            arguments["block_table"] = metadata.table[requests]
            output, _ = torch_npu.npu_fused_infer_attention_score(
                call.query[rows].contiguous(), **arguments, **lengths
            )
            torch.where(metadata.is_real[rows], output, self._zero, out=call.out[rows])

    def _try_head_size(self) -> None:
        """Which sizes FIA takes in the packed form depends on CANN's release, so ask it."""
        spec, like = self.spec, self._zero
        block = like.new_zeros(1, self.context.page_size, spec.num_kv_heads * spec.head_dim)
        try:
            torch_npu.npu_fused_infer_attention_score(
                like.new_zeros(1, spec.num_heads, spec.head_dim),
                block,
                block,
                block_table=like.new_zeros(1, 1, dtype=torch.int32),
                actual_seq_lengths=[1],
                actual_seq_lengths_kv=[1],
                **self._options,
            )
            torch_npu.npu.synchronize()
        except RuntimeError as error:
            raise PluginError(
                f"FIA on CANN {torch_npu.npu.utils.get_cann_version()} refuses heads of size "
                f"{spec.head_dim} ({error}); upgrade CANN, or name the reference backend"
            ) from error

    def _pages_behind(self, lengths: HostLengths) -> Any:
        """Each request's pages that lie wholly before its window.

        The engine may have freed them, and FIA reads in tiles that are wider than a page. So
        they are left out, which changes nothing else: the mask is aligned to the end.
        """
        starts = lengths.query_starts
        first_query = lengths.seq_lens - (starts[1:] - starts[:-1])
        return (first_query + 1 - self.spec.window).clip(0) // self.context.page_size

    def _capture_task(
        self, metadata: Metadata, query: torch.Tensor, arguments: dict[str, Any]
    ) -> torch.Tensor:
        output: torch.Tensor = self._output[: len(query)]
        arguments["query"] = self._query[: len(query)].copy_(query)
        if not metadata.tasks:
            self._grow_workspace({**arguments, **metadata.lengths})
        arguments |= {"workspace": self._workspace, "out": [output, self._unused_lse]}
        metadata.tasks.append(Task.capture(arguments, metadata.lengths))
        return output

    def _grow_workspace(self, arguments: Arguments) -> None:
        """Graphs share the largest so far. Earlier tasks keep the one that they were given."""
        wanted = torch_npu._npu_fused_infer_attention_score_get_max_workspace(**arguments)
        if self._workspace is None or wanted.nbytes > self._workspace.nbytes:
            self._workspace = wanted


def _check_lengths(name: str, lengths: object, size: int) -> None:
    """A device tensor would do for FIA too, at the hidden cost of a read in every layer."""
    if isinstance(lengths, np.ndarray) and (lengths.dtype, lengths.shape) == (np.int32, (size,)):
        return
    found = type(lengths).__name__
    if isinstance(lengths, np.ndarray):
        found = f"{lengths.dtype} of shape {lengths.shape}"
    raise StepError(
        f"{name} must be a one-dimensional int32 array of {size} entries on the host, not {found}"
    )
