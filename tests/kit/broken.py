"""Backends that are each wrong in one way that some engine has shipped."""

from dataclasses import replace
from typing import ClassVar

import torch

from attnreg import GraphSupport, Padding, Registry, Support
from attnreg_backends.reference import ReferenceBackend
from attnreg_backends.state import StateBackend
from tests.support.plugins import make_plugin

ALWAYS = Support(GraphSupport.ALWAYS, "so it claims", padding=Padding.EMPTY)


def registry_with(build, report=ALWAYS, **info):
    info = {"features": ("soft_cap", "sinks", "temperature", "fp8_kv"), **info}
    if isinstance(build, type) and issubclass(build, StateBackend):
        report, info = replace(report, level="UNIFORM_SINGLE_TOKEN_DECODE"), {"kinds": ["state"]}
    return Registry([make_plugin("subject", report, build=build, **info)])


def seeing(step, **tensors):
    return replace(step, device=step.device._replace(**tensors))


def misreading(**changes):
    def build(context):
        return ReferenceBackend(replace(context, spec=replace(context.spec, **changes)))

    return build


class StaleHostLengths(ReferenceBackend):
    def attend(self, metadata, step, call):
        lengths = torch.tensor(step.host.seq_lens.tolist())
        super().attend(metadata, seeing(step, seq_lens=lengths), call)


class FrozenOffsets(ReferenceBackend):
    """Right for decodes, whose offsets never change."""

    def attend(self, metadata, step, call):
        if step.shape.captured:
            evenly = (
                torch.arange(step.shape.requests + 1) * step.shape.tokens // step.shape.requests
            )
            lengths = step.device.seq_lens
            fits = (evenly.diff() <= lengths) & (evenly.diff() > 0)
            step = seeing(step, query_starts=evenly, seq_lens=lengths * fits)
        super().attend(metadata, step, call)


class LongestLengthFrozen(ReferenceBackend):
    """Bounds its loop by the captured step's lengths, and not by the shape's limit."""

    def attend(self, metadata, step, call):
        bound = max(32, int(step.host.seq_lens.max()))
        super().attend(metadata, seeing(step, seq_lens=step.device.seq_lens.clamp(max=bound)), call)


class SlotMinusOne(ReferenceBackend):
    def write(self, metadata, step, call):
        real = torch.arange(step.shape.tokens) < step.device.counts[1]
        super().write(metadata, seeing(step, slots=step.device.slots.where(real, -1)), call)


class StaleSlots(ReferenceBackend):
    """Refreshes only the real rows, so padding writes where a larger batch last did."""

    def allocate(self, step):
        return step.device.slots.clone()

    def fill(self, slots, step):
        slots[: step.num_tokens] = step.device.slots[: step.num_tokens]

    def write(self, slots, step, call):
        super().write(None, seeing(step, slots=slots), call)


class OwnPages(ReferenceBackend):
    """Sound: it keeps a copy of the page table, as a planned wrapper does."""

    def allocate(self, step):
        return {"pages": torch.zeros_like(step.page_table)}

    def fill(self, metadata, step):
        metadata["pages"].copy_(step.page_table)

    def attend(self, metadata, step, call):
        super().attend(None, replace(step, page_table=metadata["pages"]), call)


class Reallocates(OwnPages):
    def fill(self, metadata, step):
        metadata["pages"] = step.page_table.clone()


class ForgetsReplay(OwnPages):
    def replay(self, metadata, step):
        pass


class SharedBetweenGroups(OwnPages):
    by_shape: ClassVar = {}

    def allocate(self, step):
        return self.by_shape.setdefault(step.shape, super().allocate(step))

    def close(self):
        self.by_shape.clear()


class GrowsItsWorkspace(ReferenceBackend):
    scratch = torch.empty(0)

    def fill(self, metadata, step):
        if len(self.scratch) < step.shape.tokens:
            self.scratch = torch.empty(step.shape.tokens)


class ReadsLengthsBack(ReferenceBackend):
    def replay(self, metadata, step):
        self.longest = int(step.device.seq_lens.max())


class ReadsInsideTheGraph(ReferenceBackend):
    def attend(self, metadata, step, call):
        if step.device.counts.tolist()[0]:
            super().attend(metadata, step, call)


class DirtyPadding(ReferenceBackend):
    def attend(self, metadata, step, call):
        out = torch.empty_like(call.out)
        super().attend(metadata, step, call._replace(out=out))
        real = torch.arange(len(out)) < step.device.counts[1]
        call.out.copy_(out.where(real[:, None, None], call.out))


class TouchesTheScratchPage(ReferenceBackend):
    def attend(self, metadata, step, call):
        super().attend(metadata, step, call)
        call.out.add_(0 * call.cache.values[-1, 0, 0].float() * (step.device.counts[0] > 0))


class WritesAfterAttending(ReferenceBackend):
    """Each request sees its own new tokens, and not those of one later in the batch."""

    def forward(self, metadata, step, call):
        if step.shape.captured or step.num_requests < 2:
            return super().forward(metadata, step, call)
        first = int(step.host.query_starts[1])
        own = call._replace(key=call.key[:first], value=call.value[:first])
        self.write(metadata, seeing(step, slots=step.device.slots[:first]), own)
        self.attend(metadata, step, call)
        early = call.out[:first].clone()
        super().forward(metadata, step, call)
        call.out[:first] = early
        return None


class LosesTheLastTokenFarOut(ReferenceBackend):
    def attend(self, metadata, step, call):
        lengths = step.device.seq_lens
        super().attend(metadata, seeing(step, seq_lens=lengths - (lengths > 1000).int()), call)


class IgnoresScales(ReferenceBackend):
    def forward(self, metadata, step, call):
        cache = replace(call.cache, key_scale=1.0, value_scale=1.0)
        super().forward(metadata, step, call._replace(cache=cache))


class AssumesContiguousPages(ReferenceBackend):
    def attend(self, metadata, step, call):
        keys = call.cache.keys
        flat = keys.as_strided(keys.shape, torch.empty(keys.shape).stride())
        super().attend(metadata, step, call._replace(cache=replace(call.cache, keys=flat)))


class OneTokenDecodesOnly(ReferenceBackend):
    def attend(self, metadata, step, call):
        if step.shape.decode and step.shape.captured:
            step = seeing(step, query_starts=torch.arange(step.shape.requests + 1))
        super().attend(metadata, step, call)


class RefusesLargeSteps(ReferenceBackend):
    def fill(self, metadata, step):
        if step.num_tokens > 40:
            raise ValueError("too many rows")


class KeepsTheLastRequestsState(StateBackend):
    def forward(self, metadata, step, call):
        host = step.host._replace(seq_lens=step.host.seq_lens + 1)
        super().forward(metadata, replace(step, host=host), call)


class PadsWithSlotZero(StateBackend):
    def forward(self, metadata, step, call):
        real = torch.arange(step.shape.requests) < step.device.counts[0]
        super().forward(metadata, seeing(step, state_slots=step.device.state_slots * real), call)
