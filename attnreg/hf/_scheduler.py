"""Which tokens each step runs: chunked prefill, with requests joining as others finish."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from attnreg._metadata.batch import Batch, IntArray
from attnreg._resolver.plan import Plan
from attnreg.hf._drafts import draft
from attnreg.hf._job import Job

# Decodes that are queued before their tokens are read. A request that ends wastes the rest.
RUN_AHEAD = 8
NO_DRAFT = -1


class Turn(NamedTuple):
    """The work between two readings of sampled tokens.

    Attributes:
        rows: The tokens to sample after, or `None` for all.
        slots: The requests that those belong to.
        drafts: `[slots, k]`: the guesses among their tokens, and then `NO_DRAFT`.
        steps: How many steps to run, each on the tokens that the last one sampled.
        needs_drafts: Whether `token_ids` has only each request's first, and the draft model is to
            add the rest.
    """

    batch: Batch
    token_ids: IntArray
    rows: IntArray | None
    slots: IntArray
    drafts: IntArray | None = None
    steps: int = 1
    needs_drafts: bool = False


class Scheduler:
    """Gives each running request a slot, and all the pages that it can need.

    State is kept in arrays by slot, so that a step loops over no requests, drafting aside. A slot's
    row of the page table is sent to the device once, when a request is admitted to it.

    Attributes:
        results: Each finished request's new tokens.
        drafted: The drafts that have been verified.
        accepted: Those that were right.
    """

    def __init__(
        self,
        job: Job,
        plan: Plan,
        num_pages: int,
        end_tokens: Collection[int],
        device: torch.device,
        has_draft_model: bool = False,
    ) -> None:
        config = self._config = plan.config
        self._job, self._page_size = job, plan.page_size
        self._has_draft_model, self.drafted, self.accepted = has_draft_model, 0, 0
        self._fills_drafts = bool(plan.decode_sizes and not plan.ragged_sizes)
        self._end_tokens = np.array(list(end_tokens), np.int64)
        # The CPU has no queue to keep full, so there a wasted step would buy nothing.
        self._run_ahead = 1 if end_tokens and config.device.platform == "cpu" else RUN_AHEAD
        self._room = min(config.max_seq_len, num_pages * plan.page_size)
        job.check_fits(config.max_seq_len, f"max_seq_len is {config.max_seq_len}")
        job.check_fits(self._room, f"the cache's {num_pages} pages hold {self._room}")
        self.results: list[list[int]] = [[] for _ in job.prompts]
        self._waiting = deque(range(len(job.prompts)) if job.max_new_tokens else ())

        slots = min(len(job.prompts), config.decode_tokens // config.query_len)
        width = max(job.lengths, default=0) + config.query_len
        self._tokens = np.zeros((slots, width), np.int64)
        self._table = np.zeros((slots, -(-width // plan.page_size)), np.int32)
        self._device_table = torch.zeros(self._table.shape, dtype=torch.int32, device=device)
        self._request, self._known, self._computed, self._limit = np.zeros((4, slots), np.int64)
        self._free_slots, self._free_pages = list(range(slots)), list(range(num_pages))
        self._running = np.zeros(0, np.int64)  # oldest first, which puts decodes before prefills

    def next_turn(self) -> Turn | None:
        """The next step, or `None` once every request has finished."""
        already_running = len(self._running)
        self._admit()
        if len(self._running) > already_running:
            self._send_rows(self._running[already_running:])
        if not self._running.size:
            return None
        slots = self._running
        pending = self._known[slots] - self._computed[slots]
        if pending.max() == 1 and self._computed[slots].all():
            return self._decode(slots)
        spare = self._config.step_tokens - (pending.cumsum() - pending)
        query = np.minimum(pending, spare)[spare > 0]
        slots, ends = slots[: len(query)], query.cumsum()
        positions = np.arange(ends[-1]) + (self._computed[slots] - ends + query).repeat(query)
        ready = query == pending[: len(query)]
        batch, token_ids = self._advance(slots, query), self._tokens[slots.repeat(query), positions]
        return Turn(batch, token_ids, ends[ready] - 1, slots[ready])

    def accept(self, turn: Turn, sampled: IntArray) -> None:
        """Keep each request's sampled tokens, up to its end. Those after a wrong draft go."""
        slots, known = turn.slots, self._known[turn.slots]
        if turn.drafts is None:
            sampled = sampled.reshape(len(slots), -1)
            counts = np.full(len(slots), sampled.shape[1])
        else:
            sampled, counts = self._verified(
                turn.drafts.reshape(len(slots), turn.steps, -1), sampled
            )
        self._tokens[slots[:, None], known[:, None] + np.arange(sampled.shape[1])] = sampled
        is_end = (sampled[..., None] == self._end_tokens).any(axis=2)
        up_to_end = 1 + (~is_end[:, :-1]).cumprod(axis=1).sum(axis=1)
        kept = np.minimum(np.minimum(counts, up_to_end), self._limit[slots] - known)
        known = self._known[slots] = known + kept
        self._computed[slots] = known - 1
        ended = is_end[np.arange(len(slots)), kept - 1] | (known == self._limit[slots])
        for slot in slots[ended].tolist():
            self._finish(slot)

    def _verified(self, drafts: IntArray, sampled: IntArray) -> tuple[IntArray, IntArray]:
        """For each request, the tokens that stand at the start of a row, and how many they are."""
        first = np.ones((*drafts.shape[:2], 1), bool)
        ran = np.concatenate([first, drafts != NO_DRAFT], axis=2)
        tokens = np.zeros(ran.shape, np.int64)
        tokens[ran] = sampled.ravel()
        is_right = np.logical_and.accumulate(tokens[..., :-1] == drafts, axis=2)
        self.drafted += int(ran[..., 1:].sum())
        self.accepted += int(is_right.sum())
        stands = np.concatenate([first, is_right], axis=2).reshape(len(drafts), -1)
        order = np.argsort(~stands, axis=1, kind="stable")
        return np.take_along_axis(tokens.reshape(stands.shape), order, 1), stands.sum(axis=1)

    def _decode(self, slots: IntArray) -> Turn:
        computed, width = self._computed[slots], self._config.query_len
        last, room = self._tokens[slots, computed], self._room - int(computed.max())
        if width > 1 and not self._has_draft_model:
            return self._with_ngram_drafts(slots, last, min(width, room) - 1)
        width = width if room >= width else 1
        left = int((self._limit[slots] - self._known[slots]).min())
        steps = min(self._run_ahead, -(-left // width), room // width)
        batch = self._advance(slots, np.full(len(slots), width))
        return Turn(batch, last, None, slots, steps=steps, needs_drafts=width > 1)

    def _with_ngram_drafts(self, slots: IntArray, last: IntArray, most: int) -> Turn:
        """Only where uniform decodes alone have graphs are short drafts filled up, by repeating."""
        drafts = np.full((len(slots), most), NO_DRAFT)
        for row, slot in enumerate(slots.tolist()):
            known = self._known[slot]
            found = draft(self._tokens[slot, :known], most)
            if self._fills_drafts:
                drafts[row] = np.resize(found if len(found) else last[row], most)
            else:
                found = found[: self._limit[slot] - known - 1]
                drafts[row, : len(found)] = found
        token_ids = np.column_stack((last, drafts))
        batch = self._advance(slots, (token_ids != NO_DRAFT).sum(axis=1))
        return Turn(batch, token_ids[token_ids != NO_DRAFT], None, slots, drafts if most else None)

    def _advance(self, slots: IntArray, query: IntArray) -> Batch:
        batch = Batch(query, self._computed[slots], self._device_table, slots, rows=slots)
        self._computed[slots] += query
        return batch

    def _admit(self) -> None:
        while self._waiting and self._free_slots:
            prompt = self._job.prompts[self._waiting[0]]
            limit = len(prompt) + self._job.max_new_tokens
            pages = self._pages_for(limit)
            if pages > len(self._free_pages):
                return
            slot = self._free_slots.pop()
            self._table[slot, :pages] = self._free_pages[-pages:]
            del self._free_pages[-pages:]
            self._tokens[slot, : len(prompt)] = prompt
            self._request[slot], self._limit[slot] = self._waiting.popleft(), limit
            self._known[slot], self._computed[slot] = len(prompt), 0
            self._running = np.append(self._running, slot)

    def _send_rows(self, slots: IntArray) -> None:
        table = self._device_table
        rows, pages = (
            torch.from_numpy(each).to(table.device, non_blocking=True)
            for each in (slots, self._table[slots])
        )
        table.index_copy_(0, rows, pages)

    def _finish(self, slot: int) -> None:
        limit = int(self._limit[slot])
        new = self._tokens[slot, limit - self._job.max_new_tokens : self._known[slot]]
        self.results[self._request[slot]] = new.tolist()
        self._free_pages += self._table[slot, : self._pages_for(limit)].tolist()
        self._free_slots.append(slot)
        self._running = self._running[self._running != slot]

    def _pages_for(self, limit: int) -> int:
        return -(-min(limit + self._config.speculative_tokens, self._room) // self._page_size)
