"""The Triton backend's hooks."""

from collections.abc import Sequence

from attnreg import AttentionBackend, AttentionCall, AttentionExtras, BackendContext, Step
from attnreg_backends.expansion import run_absorbed
from attnreg_backends.triton.balance import DecodeList
from attnreg_backends.triton.run import Attention, Operands
from attnreg_backends.triton.schedule import WorkList
from attnreg_backends.triton.tiling import Tiling, most_stored_tokens, tilings
from attnreg_backends.triton.write import Packed, write_kv

_LONG_PROMPT = 768
_PLAIN = AttentionExtras()


class TritonBackend(AttentionBackend[Sequence[Attention]]):
    """Its metadata is which work lists a step needs. The device fills them at each replay."""

    clears_padding = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._tilings = tilings(context.config, self.spec)
        self._decodes = {each: self._attention(each) for each in self._tilings.decodes}
        self._mixed = [self._attention(each) for each in self._tilings.mixed]
        self._most_stored = most_stored_tokens(context.config, self.spec, self._tilings.mixed[0])

    def allocate(self, step: Step) -> Sequence[Attention]:
        if not _is_decode(step):
            return self._mixed
        shape, requests = step.shape, step.shape.requests
        if step.ragged_decode and shape.captured:  # guess that requests bring half of their drafts
            requests = min(requests - 1, 2 * shape.tokens // (1 + self.context.config.query_len))
        return (self._decodes[self._tilings.for_decode(requests)],)

    def eager(self, step: Step) -> Sequence[Attention]:
        if _is_warm_up(step):
            return [*self._decodes.values()] if _is_decode(step) else self._mixed
        return [
            each
            for each in self.allocate(step)
            if step.min_query_len <= each.work.tiling.longest
            and step.shape.max_query_len >= each.work.tiling.shortest
        ]

    def derive(self, metadata: Sequence[Attention], step: Step) -> None:
        for each in metadata:
            if _is_warm_up(step) and isinstance(each.work, DecodeList):
                each.work.find_groups(step, self.context.page_size)
            each.work.build(step, self.context.page_size)

    def forward(self, metadata: Sequence[Attention], step: Step, call: AttentionCall) -> None:
        self._forward(metadata, step, call, _PLAIN)

    def forward_extended(
        self,
        metadata: Sequence[Attention],
        step: Step,
        call: AttentionCall,
        extras: AttentionExtras,
    ) -> None:
        run_absorbed(self._forward, metadata, step, call, extras)

    def attend(self, metadata: Sequence[Attention], step: Step, call: AttentionCall) -> None:
        self._forward(metadata, step, call, AttentionExtras(writes=False))

    def write(self, metadata: Sequence[Attention], step: Step, call: AttentionCall) -> None:
        write_kv(step, call, self.spec)

    def _forward(
        self,
        metadata: Sequence[Attention],
        step: Step,
        call: AttentionCall,
        extras: AttentionExtras,
    ) -> None:
        operands = Operands(
            call.query, call.cache, call.out, call.sinks, extras.lse, slopes=extras.slopes
        )
        is_warm_up, follows_write = _is_warm_up(step), False
        if extras.writes and _is_decode(step):  # a decode writes as it attends
            operands = operands._replace(new=(call.key, call.value))
        elif extras.writes and step.shape.tokens:
            packed = self._new_rows(metadata, step, call, operands)
            if follows_write := not (packed and packed.stores):
                self.write(metadata, step, call)
            if packed and is_warm_up:
                metadata[0].run(step, operands, always_merge=False)  # it is another kernel
            operands = operands._replace(packed=packed)
        for each in metadata:
            each.run(step, operands, always_merge=is_warm_up, follows_write=follows_write)
            follows_write = False

    def _new_rows(
        self, metadata: Sequence[Attention], step: Step, call: AttentionCall, operands: Operands
    ) -> Packed | None:
        """The new keys and values, where reading them in place saves more than it costs the host.

        The kernel stores them only with no context, which may hold what another request writes.
        """
        is_fresh = not step.has_context and len(metadata) == 1
        if not (is_fresh or step.shape.max_query_len >= _LONG_PROMPT or _is_warm_up(step)):
            return None
        stores = is_fresh and step.shape.tokens <= self._most_stored
        packed = Packed(call.key, call.value, slots=step.slot_mapping, stores=stores)
        return packed if metadata[0].takes_packed(operands, packed) else None

    def _attention(self, tiling: Tiling) -> Attention:
        config, device = self.context.config, self.context.driver.device
        work = (DecodeList if tiling.request_tiles else WorkList)(tiling, self.spec, config, device)
        return Attention(work, self.spec, self.context.workspace, config.device.sm_count)


def _is_decode(step: Step) -> bool:
    return step.shape.decode or step.ragged_decode


def _is_warm_up(step: Step) -> bool:
    """A step of nothing but padding launches every kernel, so that none is compiled later."""
    return not step.num_requests and not step.shape.captured
