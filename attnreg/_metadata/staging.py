"""One group's metadata on its way to the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from attnreg._contract.driver import Driver
from attnreg._contract.step import HostLengths, Step, StepShape, StepTensors
from attnreg._errors import ConfigError
from attnreg._forward.group_backend import Lane, LoadedLane
from attnreg._graphs.dispatch import GraphKey, Route
from attnreg._metadata.checker import CheckedBatch
from attnreg._metadata.packing import Form, Layout, Packed, PagesForm, StateForm, layout_of
from attnreg._metadata.padding import Frame
from attnreg._metadata.pages import Pages
from attnreg._metadata.upload import Upload
from attnreg._resolver.plan import Group, Plan
from attnreg._specs.layers import StateSpec

MAX_TABLE_ENTRIES = 2**28
_FORMS_KEPT = 256


@dataclass(slots=True)
class Staged:
    """A step's packed metadata, still on the host."""

    form: Form[Any]
    packed: Packed
    device_table: Callable[[], torch.Tensor] | None = None


class Stage:
    """One group's metadata buffer, sized once for the largest padded batch and a filler request.

    Args:
        lanes: The lane for other steps, and the lane for decodes.
        scratch: The page or the state slot that padding uses.
    """

    def __init__(
        self, plan: Plan, group: Group, lanes: tuple[Lane, Lane], scratch: int, driver: Driver
    ) -> None:
        self._config = config = plan.config
        self.lanes, self._index, self._driver = lanes, group.index, driver
        self._page_size, self._scratch = plan.page_size, scratch
        self._has_state = isinstance(group.spec, StateSpec)
        page = min(lane.page_size for lane in lanes)
        tokens, requests = config.step_tokens, config.max_seqs + 1
        longest = max(config.max_seq_len, config.query_len)
        pages = requests * -(-longest // page) + tokens // page + 1
        self._max_pages = 0 if self._has_state else pages
        if self._max_pages > MAX_TABLE_ENTRIES:
            raise ConfigError(
                f"max_seqs x max_seq_len needs a page table of {pages:,} entries, "
                f"past the limit of {MAX_TABLE_ENTRIES:,}"
            )
        size = layout_of(tokens, requests, self._has_state).pages.start + self._max_pages
        self.buffer = torch.zeros(size, dtype=torch.int32, device=driver.device)
        self._upload = Upload(self.buffer, driver)
        self._captured_tensors: dict[StepShape, StepTensors] = {}
        self._captured_forms: dict[tuple[GraphKey | None, int, int], Form[Any]] = {}

    def pack(self, checked: CheckedBatch, route: Route) -> Staged:
        lengths, place = checked.lengths, checked.places[self._index]
        form = self._captured_forms.get((route.key, lengths.requests, lengths.tokens))
        form = form or self._new_form(checked, route)
        staged = Staged(form, form.fill(lengths, place))
        if isinstance(place, Pages) and place.device_table is not None:
            staged.device_table = self._driver.hand_over(place.device_table)
        return staged

    def send(self, staged: Staged) -> None:
        """Queue the copy to the device."""
        self._upload.send(staged.packed)
        if staged.device_table:
            step, table = self._step(staged), staged.device_table()
            used = step.host.page_starts.item(step.num_requests)
            split = self._page_size // self.lanes[step.shape.decode].page_size
            _look_up(step.device.slots[: step.num_tokens], table, self._page_size)
            _look_up(step.device.pages[:used], table, split)

    def run_hook(self, staged: Staged, key: GraphKey | None) -> LoadedLane:
        step = self._step(staged)
        return self.lanes[step.shape.decode].load(step, key)

    def _new_form(self, checked: CheckedBatch, route: Route) -> Form[Any]:
        frame = Frame.of(checked.lengths, route, checked.decode, self._config)
        lane = self.lanes[frame.shape.decode]
        form = (
            StateForm(frame, lane.padding, self._scratch)
            if self._has_state
            else PagesForm(frame, lane.padding, self._scratch, self._page_size, lane.page_size)
        )
        if frame.shape.captured:
            if len(self._captured_forms) >= _FORMS_KEPT:
                self._captured_forms.clear()
            self._captured_forms[route.key, frame.requests, frame.tokens] = form
        return form

    def _step(self, staged: Staged) -> Step:
        frame, layout, packed = staged.form.frame, staged.form.layout, staged.packed
        host = HostLengths(
            packed[layout.query_starts],
            packed[layout.seq_lens],
            packed[layout.page_starts],
            packed[layout.state_slots],
        )
        tensors = self._captured_tensors.get(frame.shape) or self._tensors(frame.shape, layout)
        return Step(frame.shape, frame.requests, frame.tokens, host, tensors)

    def _tensors(self, shape: StepShape, layout: Layout) -> StepTensors:
        buffer = self.buffer
        with torch.inference_mode(False):
            tensors = StepTensors(
                counts=buffer[layout.counts],
                positions=buffer[: shape.tokens],
                query_starts=buffer[layout.query_starts],
                seq_lens=buffer[layout.seq_lens],
                page_starts=buffer[layout.page_starts],
                pages=buffer.narrow(0, layout.pages.start, self._max_pages),
                slots=buffer.narrow(0, layout.slots.start, shape.tokens),
                state_slots=buffer[layout.state_slots],
            )
        if shape.captured:
            self._captured_tensors[shape] = tensors
        return tensors


def _look_up(places: torch.Tensor, table: torch.Tensor, units_per_page: int) -> None:
    """Turn places in a device table, counted in parts of a page, into places in the cache."""
    pages = table[places // units_per_page]
    torch.add(places % units_per_page, pages, alpha=units_per_page, out=places)
