"""The `flashinfer` backend: FA2 and FA3 behind FlashInfer's planned wrappers."""

import numpy as np
import torch

from attnreg import AttentionCall, BackendContext, Step, warn_if_untested
from attnreg_backends.flashinfer.base import LibraryBackend, aligned
from attnreg_backends.flashinfer.sizes import TILE
from attnreg_backends.flashinfer.trees import TreeMask, TreeWrapper
from attnreg_backends.flashinfer.wrappers import DecodeWrapper, PrefillWrapper

# FA2's time for a tile over FA3's, from a prefill of 4,096 tokens on an H100.
FA3_SPEEDUP = 1.6


class FlashInferBackend(LibraryBackend[DecodeWrapper | PrefillWrapper]):
    """Keeps a wrapper for each graph, and one of each kernel family for eager steps."""

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        config = context.config
        # FA3 wants an fp8 query with an fp8 cache. It also reads pages that have left a window,
        # which the engine may have freed.
        self._has_fa3 = config.device.capability == 90 and not (config.fp8_kv or self.spec.window)
        self._eager_decode: DecodeWrapper | PrefillWrapper | None = None
        self._tree_mask = TreeMask(context) if config.tree_drafts else None
        if self._tree_mask:
            warn_if_untested("flashinfer-python", self.library.__version__, "flashinfer with trees")
        self._eager_prefill: dict[str, PrefillWrapper] = {}

    def allocate(self, step: Step) -> DecodeWrapper | PrefillWrapper:
        if step.shape.decode:
            return self._for_decodes(step)
        return PrefillWrapper(self, self._graph_family(step), step)

    def fill(self, metadata: DecodeWrapper | PrefillWrapper, step: Step) -> None:
        metadata.plan(step)

    def eager(self, step: Step) -> DecodeWrapper | PrefillWrapper:
        wrapper: DecodeWrapper | PrefillWrapper
        if step.shape.decode:
            wrapper = self._eager_decode = self._eager_decode or self._for_decodes(None)
        else:
            if not self._eager_prefill:
                self._build_eager_prefill(step)
            wrapper = self._eager_prefill[self._eager_family(step)]
        self.fill(wrapper, step)
        return wrapper

    def derive(self, metadata: DecodeWrapper | PrefillWrapper, step: Step) -> None:
        if self._tree_mask:
            self._tree_mask.fill(step)

    def attend(
        self,
        metadata: DecodeWrapper | PrefillWrapper,
        step: Step,
        call: AttentionCall,
        lse: torch.Tensor | None = None,
    ) -> None:
        cache = call.cache
        metadata.run(
            aligned(call.query),
            (cache.keys, cache.values),
            k_scale=float(cache.key_scale),
            v_scale=float(cache.value_scale),
            out=call.out,
            lse=lse,
            return_lse=lse is not None,
        )

    def _for_decodes(self, step: Step | None) -> DecodeWrapper | PrefillWrapper:
        mask = self._tree_mask
        return TreeWrapper(self, mask, step) if mask else DecodeWrapper(self, step)

    def _build_eager_prefill(self, step: Step) -> None:
        """A first plan compiles its kernels, so the warm-up step is planned in each family."""
        families = ("fa2", "fa3") if self._has_fa3 else ("fa2",)
        wrappers = {family: PrefillWrapper(self, family) for family in families}
        for wrapper in wrappers.values():
            wrapper.plan(step)
        self._eager_prefill = wrappers

    def _eager_family(self, step: Step) -> str:
        """The faster family for this batch, by the keys that each one's tiles would visit.

        FA3 gives every query head a tile of its own and never splits a context, so it loses to
        FA2 on decodes and on a short query with a long context.
        """
        if not self._has_fa3 or step.shape.max_query_len < TILE:
            return "fa2"
        spec, sms = self.spec, self.context.config.device.sm_count
        queries = np.diff(step.host.query_starts).astype(np.int64)
        keys = step.host.seq_lens - queries // 2
        group = spec.num_heads // spec.num_kv_heads
        fa2 = -(-queries * group // TILE) @ keys * spec.num_kv_heads / sms
        fa3 = max(-(-queries // TILE) @ keys * spec.num_heads / sms, keys.max())
        return "fa3" if fa3 < FA3_SPEEDUP * fa2 else "fa2"

    def _graph_family(self, step: Step) -> str:
        """A graph keeps its family, so it takes FA3 only where no batch could make that slow."""
        tiles, sms = step.shape.tokens // TILE, self.context.config.device.sm_count
        is_long = tiles >= step.shape.requests and tiles * self.spec.num_heads >= sms
        return "fa3" if self._has_fa3 and is_long else "fa2"
