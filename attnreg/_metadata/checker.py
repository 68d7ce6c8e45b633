"""The host's check of a batch, before anything is changed. It reads no table on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from attnreg._contract.driver import Driver
from attnreg._errors import StepError
from attnreg._metadata.batch import INDEX_TYPES, Batch, CheckedBatch, IntArray, PaddedBatch, Table
from attnreg._metadata.drafts import DraftChecker
from attnreg._metadata.host_table import HostTableReader, check_table
from attnreg._metadata.layout import GroupLayout
from attnreg._metadata.lengths import LengthChecker, check_bounds, host_ints
from attnreg._metadata.spans import check_spans
from attnreg._resolver.plan import Plan

_TABLE_TYPES = (torch.Tensor, np.ndarray, list)


class BatchChecker:
    """Admits batches that fit a plan and its cache."""

    def __init__(
        self,
        plan: Plan,
        layouts: Sequence[GroupLayout],
        driver: Driver,
        held: torch.Tensor | None = None,
    ) -> None:
        self._plan, self._layouts, self._driver = plan, layouts, driver
        self._lengths = LengthChecker(plan.config)
        self._variants = (None, *plan.config.variants)
        self._paged = [index for index, layout in enumerate(layouts) if layout.width]
        self._states = [layout for layout in layouts if not layout.width]
        self._has_spans = any("spans" in group.spec.features for group in plan.groups)
        self.drafts = DraftChecker(plan.config, driver.device, bool(self._states), held)

    def check(self, batch: Batch, on_scratch: bool = False, passes: int = 0) -> CheckedBatch:
        """Check one step, or the first of a loop of `passes`.

        With `on_scratch`, the scratch pages and slots behind the engine's are admitted too.
        """
        if not isinstance(batch, Batch):
            raise StepError(f"a step needs an attnreg.Batch, not {type(batch).__name__}")
        if batch.variant not in self._variants:
            raise StepError(f"variant is {batch.variant!r}; the config has {list(self._variants)}")
        checked = self._lengths.check(batch.query_lens, batch.computed_lens)
        checked.on_scratch = on_scratch
        if batch.rows is not None:
            checked.rows, checked.last_row = self._lengths.rows(batch.rows, checked.requests)
        if self._states:
            checked.state_slots = self._state_slots(batch.state_slots, checked)
        if passes or batch.rejected is not None or batch.parents is not None:
            checked.drafts = self.drafts.check(batch, checked, passes)
        if checked.requests and passes:
            self._check_loop(batch, checked, passes)
        elif checked.requests:
            checked.tables = self._tables(batch.page_table, checked)
        if batch.spans is not None:
            check_spans(batch.spans, checked, self._has_spans)
        return checked

    def _check_loop(self, batch: Batch, checked: CheckedBatch, passes: int) -> None:
        """The limits and the tables must hold its last pass."""
        first, most = checked.seq_lens, self._plan.config.max_seq_len
        if checked.max_query_len > 1:
            raise StepError("in a loop, each request brings one token: query_lens must all be 1")
        checked.seq_lens = first + (passes - 1)
        checked.max_seq_len += passes - 1
        if checked.max_seq_len > most:
            raise StepError(
                f"after {passes} passes, request {first.argmax()} would have "
                f"{checked.max_seq_len} tokens; max_seq_len is {most}"
            )
        checked.tables = self._tables(batch.page_table, checked)
        checked.seq_lens = first

    def _tables(self, tables: Any, batch: CheckedBatch) -> list[Table]:
        found: list[Table] = [None] * len(self._layouts)
        reader = last = checked = None
        # The last test is the slow one, and takes in the others.
        is_one = not isinstance(tables, dict) and (
            isinstance(tables, _TABLE_TYPES) or not isinstance(tables, Mapping)
        )
        for index in self._paged:
            table = tables if is_one else tables.get(index)
            if table is None:
                raise StepError(f"page_table is missing for {self._plan.groups[index]}")
            if not isinstance(table, torch.Tensor):
                reader = reader or HostTableReader(batch, self._plan.page_size)
                found[index], batch.is_resident = reader.read(table, self._layouts[index]), False
                continue
            if table is not last:
                last, checked = table, self._device_table(table, batch)
            found[index] = checked
        return found

    def _device_table(self, table: torch.Tensor, batch: CheckedBatch) -> Table:
        width, dtype = -(-batch.max_seq_len // self._plan.page_size), table.dtype
        if dtype not in INDEX_TYPES:
            raise StepError(f"page_table must be integers, as a tensor int32 or int64, not {dtype}")
        check_table(table.shape, batch, width)
        if table.device != self._driver.device:
            raise StepError(
                f"page_table is a tensor on {table.device}, not on {self._driver.device}; "
                "give a host table as an array or as lists"
            )
        if batch.rows is not None:
            return table
        batch.is_resident = False
        return self._driver.hand_over(table[:, :width].clone())

    def _state_slots(self, given: object, batch: CheckedBatch) -> IntArray:
        if given is None and batch.requests:
            raise StepError("state_slots is needed: the model has state layers")
        slots = host_ints("state_slots", () if given is None else given, batch.requests)
        if batch.requests:
            limit = min(each.size if batch.on_scratch else each.capacity for each in self._states)
            check_bounds("state_slots", slots, 0, limit - 1)
        if len(set(slots.tolist())) < batch.requests:
            raise StepError("state_slots gives two requests the same slot")
        return slots

    def check_padded(self, batch: PaddedBatch, needs_host_lengths: bool) -> CheckedBatch:
        """Check an engine's own tensors, for a plan of one group."""
        config = self._plan.config
        self._check_tensor("seq_lens", batch.seq_lens, 1, INDEX_TYPES)
        self._check_tensor("slot_mapping", batch.slot_mapping, 1, INDEX_TYPES)
        self._check_tensor("page_table", batch.page_table, 2, (torch.int32,))
        starts = host_ints("query_starts", batch.query_starts)
        if not len(starts) or starts[0]:
            raise StepError("query_starts must start at 0")
        query_lens = starts[1:] - starts[:-1]
        query_lens = query_lens[: np.count_nonzero(query_lens)]  # padding's are 0, and come last
        if batch.host_seq_lens is not None:
            bounds = host_ints("host_seq_lens", batch.host_seq_lens)[: len(query_lens)]
        elif needs_host_lengths:
            raise StepError("host_seq_lens is needed: the backend takes its lengths on the host")
        else:
            bounds = np.full(len(query_lens), config.max_seq_len)
        if len(bounds) < len(query_lens):
            raise StepError(
                f"host_seq_lens has {len(bounds)} entries for {len(query_lens)} requests"
            )
        room = batch.page_table.shape[1] * self._plan.page_size
        if not needs_host_lengths:
            bounds = np.minimum(bounds, min(room, config.max_seq_len))

        try:
            checked = self._lengths.check(query_lens, bounds - query_lens)
        except StepError as error:
            raise StepError(
                f"{error}. Here query_lens are the steps in query_starts, and computed_lens are "
                "what host_seq_lens, or the width of page_table, leaves before them"
            ) from None
        for name, tensor, needed, most in (
            ("seq_lens", batch.seq_lens, checked.requests, config.max_seqs),
            ("page_table", batch.page_table, checked.requests, 2**31),
            ("slot_mapping", batch.slot_mapping, max(1, checked.tokens), config.step_tokens),
        ):
            if not needed <= (rows := tensor.shape[0]) <= most:
                raise StepError(f"{name} has {rows} rows; it needs {needed}, and at most {most}")
        if checked.max_seq_len > room:
            raise StepError(f"page_table holds {room} tokens; a request has {checked.max_seq_len}")
        is_even = checked.min_query_len == checked.max_query_len == config.query_len
        if batch.decode and checked.requests and not is_even:
            raise StepError(f"in a decode, each request must bring {config.query_len} tokens")
        if batch.ragged_decode and checked.max_query_len > config.query_len:
            raise StepError(f"in a ragged decode, no request may exceed {config.query_len} tokens")
        checked.decode, checked.tables = batch.decode, [batch.page_table]
        checked.device_seq_lens, checked.slot_mapping = batch.seq_lens, batch.slot_mapping
        return checked

    def _check_tensor(
        self, name: str, tensor: object, dims: int, dtypes: Sequence[torch.dtype]
    ) -> None:
        device = self._driver.device
        if not isinstance(tensor, torch.Tensor):
            raise StepError(f"{name} must be a tensor on {device}, not {type(tensor).__name__}")
        fits = tensor.dim() == dims and tensor.dtype in dtypes and tensor.device == device
        if not fits or (tensor.stride(-1) != 1 and tensor.shape[-1] > 1):
            raise StepError(
                f"{name} must be {' or '.join(map(str, dtypes))} on {device}, with {dims} "
                f"dimensions, the last contiguous; it is {tensor.dtype} on {tensor.device}, "
                f"of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
            )
