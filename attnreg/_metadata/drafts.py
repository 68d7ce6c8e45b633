"""The host's check of what a batch says of its drafts. It reads no tensor on the device."""

import numpy as np
import torch

from attnreg._errors import StepError
from attnreg._metadata.batch import Batch, CheckedBatch, Drafts, IntArray
from attnreg._metadata.lengths import host_ints
from attnreg._specs.config import Config

_INTEGERS = {
    getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


class DraftChecker:
    """Checks `rejected`, `parents`, and the nodes that end the accepted paths.

    Args:
        has_state: Whether the model has state layers.
        held: If all of those hold drafts, the `RecurrenceCall.lengths` of one.
    """

    def __init__(
        self, config: Config, device: torch.device, has_state: bool, held: torch.Tensor | None
    ) -> None:
        self._config, self._device, self._has_state, self.held = config, device, has_state, held

    def check(self, batch: Batch, checked: CheckedBatch, passes: int) -> Drafts:
        drafts = Drafts(passes=passes)
        if batch.rejected is not None:
            if self._has_state and self.held is None:
                raise StepError(
                    "rejected was given, and the state layers cannot take back drafts: that needs "
                    "speculative_tokens, and layers that name their recurrence"
                )
            drafts.rejected = self._tensor("rejected", batch.rejected, checked.requests, "request")
            drafts.held = self.held
        if batch.parents is not None:
            if not self._config.tree_drafts:
                raise StepError("parents needs a plan with Config(tree_drafts=True)")
            drafts.parents = self._parents(batch.parents, checked)
        return drafts

    def nodes(self, given: object, batch: CheckedBatch) -> torch.Tensor | IntArray:
        if not self._config.tree_drafts:
            raise StepError("accept needs a plan with Config(tree_drafts=True)")
        if self._is_for_the_device(given):
            return self._tensor("nodes", given, batch.requests, "request")
        nodes, counts = host_ints("nodes", given, batch.requests), np.diff(batch.query_starts)
        if (is_bad := (nodes < -1) | (nodes >= counts)).any():
            at = is_bad.argmax()
            raise StepError(f"nodes[{at}] is {nodes[at]}, outside -1 to {counts[at] - 1}")
        return nodes.astype(np.int32)

    def _parents(self, given: object, batch: CheckedBatch) -> torch.Tensor | IntArray:
        if self._is_for_the_device(given):
            return self._tensor("parents", given, batch.tokens, "new token")
        parents, starts = host_ints("parents", given), batch.query_starts
        if len(parents) != batch.tokens:
            raise StepError(f"parents has {len(parents)} entries for {batch.tokens} new tokens")
        counts, most = starts[1:] - starts[:-1], self._config.query_len
        nodes = np.arange(batch.tokens) - starts[:-1].repeat(counts)
        if (is_bad := (parents < -1) | (parents >= nodes)).any():
            at = is_bad.argmax()
            raise StepError(
                f"parents[{at}] is {parents[at]}, for token {nodes[at]} of request "
                f"{starts.searchsorted(at, 'right') - 1}; a parent is an earlier one of the "
                "request's new tokens, or -1"
            )
        if (is_bad := (counts > most).repeat(counts) & (parents != nodes - 1)).any():
            request = starts.searchsorted(is_bad.argmax(), "right") - 1
            raise StepError(
                f"parents gives request {request} a tree of {counts[request]} tokens; only a "
                f"chain may have more than 1 + speculative_tokens, which is {most}"
            )
        return parents.astype(np.int32)

    def _is_for_the_device(self, given: object) -> bool:
        return isinstance(given, torch.Tensor) and (self._device.type == "cpu" or not given.is_cpu)

    def _tensor(self, name: str, given: object, count: int, unit: str) -> torch.Tensor:
        if not isinstance(given, torch.Tensor):
            found = f"a {type(given).__name__}"
        elif given.dtype in _INTEGERS and (given.shape, given.device) == ((count,), self._device):
            return given
        else:
            found = f"{given.dtype} of shape {tuple(given.shape)} on {given.device}"
        raise StepError(
            f"{name} must be a tensor of integers on {self._device}, of shape {(count,)}: one for "
            f"each {unit}; it is {found}"
        )
