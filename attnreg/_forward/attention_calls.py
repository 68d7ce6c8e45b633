"""Holding a model's attention calls against their layer's spec."""

from dataclasses import replace
from typing import Any

import torch

from attnreg._contract.backend import AttentionCall, BackendContext
from attnreg._contract.cache import torch_dtype
from attnreg._contract.extras import AttentionExtras, IndexerCall
from attnreg._errors import StepError
from attnreg._specs.layers import AttentionSpec


class CallChecker:
    """One group's checks. `layer` names the caller, and `tokens` is the rows that it must bring."""

    def __init__(self, context: BackendContext) -> None:
        self._spec, self._has_lse = context.spec, context.config.lse
        self._dtype, self._device = torch_dtype(context.config.dtype), context.driver.device

    def attention(
        self, layer: str, call: AttentionCall, extras: AttentionExtras, tokens: int
    ) -> None:
        spec, up = self._spec, extras.up_projection
        assert isinstance(spec, AttentionSpec)
        heads = spec.num_heads
        if up and not spec.latent:
            raise StepError(f"{layer}: its spec has no latent; call attnreg.attention")
        query_dim = spec.head_dim if up else spec.key_dim
        self.tensor(layer, "query", call.query, (tokens, heads, query_dim))
        self.tensor(layer, "key", call.key, (tokens, spec.cache_heads, spec.key_dim))
        self.tensor(layer, "value", call.value, (tokens, spec.cache_heads, spec.value_dim))
        if up:
            shape = (heads, up.plain_dim + spec.head_value_dim, spec.value_dim)
            name = f"up_projection, split into heads with a v_head_dim of {spec.head_value_dim},"
            self.tensor(layer, name, up.weight, shape)
        self._by_head(layer, "sinks", call.sinks, heads * spec.sinks)
        self._by_head(layer, "slopes", extras.slopes, heads * spec.alibi)
        if extras.lse is not None:
            if not self._has_lse:
                raise StepError(f"{layer}: the log-sum-exp needs a plan made with Config(lse=True)")
            self._packed(layer, "lse", extras.lse, (tokens, heads), torch.float32)
        if (extras.indices is None) != (spec.indexer is None):
            raise StepError(f"{layer}: give indices if, and only if, its spec has an indexer")
        if spec.indexer and extras.indices is not None:
            self._packed(
                layer, "indices", extras.indices, (tokens, spec.indexer.top_k), torch.int32
            )

    def indexer(self, layer: str, call: IndexerCall, tokens: int) -> None:
        assert isinstance(self._spec, AttentionSpec)
        indexer = self._spec.indexer
        assert indexer
        heads, dim = indexer.num_heads, indexer.head_dim
        self.tensor(layer, "the indexer's query", call.query, (tokens, heads, dim))
        self.tensor(layer, "the indexer's key", call.key, (tokens, dim))
        self.tensor(layer, "the indexer's weights", call.weights, (tokens, heads), torch.float32)
        if (top_k := call.out.shape[1]) != indexer.top_k:
            raise StepError(f"{layer}: its indexer's top_k is {indexer.top_k}, not {top_k}")

    def tensor(
        self,
        layer: str,
        name: str,
        tensor: torch.Tensor,
        shape: tuple[int, ...],
        dtype: torch.dtype | None = None,
    ) -> None:
        dtype, device = dtype or self._dtype, self._device
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
            raise StepError(
                f"{layer}: {name} must be {dtype} of shape {shape} on {device}, "
                f"not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            )

    def _packed(self, layer: str, name: str, tensor: torch.Tensor, *form: Any) -> None:
        self.tensor(layer, name, tensor, *form)
        if not tensor.is_contiguous():
            raise StepError(f"{layer}: {name} must be contiguous")

    def _by_head(self, layer: str, name: str, tensor: torch.Tensor | None, count: int) -> None:
        given = None if tensor is None else (*tensor.shape, tensor.device)
        if given != ((count, self._device) if count else None):
            wanted = f"{count} {name} on {self._device}" if count else f"no {name}"
            raise StepError(f"{layer}: its spec has {wanted}, and the call has {given}")


def is_plain(extras: AttentionExtras) -> bool:
    """Whether `Backend.forward` can be told all of the call."""
    has_tensors = not (extras.lse is extras.slopes is extras.indices is None)
    return extras.writes and not (has_tensors or extras.up_projection)


def first_rows(
    call: AttentionCall, extras: AttentionExtras, rows: int
) -> tuple[AttentionCall, AttentionExtras]:
    query, key, value, out, cache, sinks = call
    if extras.lse is not None:
        extras = replace(extras, lse=extras.lse[:rows])
    if extras.indices is not None:
        extras = replace(extras, indices=extras.indices[:rows])
    return AttentionCall(query[:rows], key[:rows], value[:rows], out[:rows], cache, sinks), extras
