"""The model's results, at addresses that graphs can rely on."""

import threading
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from attnreg._contract.driver import Driver
from attnreg._errors import StepError
from attnreg._forward.context import current_context
from attnreg._forward.tape import Rows
from attnreg._metadata.input_buffer import FirstRows
from attnreg._runner.prepared import PreparedStep

Leaves: TypeAlias = list[torch.Tensor | None]


class Result:
    """A forward function's result: any nesting of tensors with a row a token, or a request.

    Make it inside the forward context, which knows the tensors that were marked.
    """

    def __init__(self, result: Any, padded: Rows) -> None:
        leaves, self._structure = tree_flatten(result)
        self._is_bare = self._structure.is_leaf()
        marked = [each() for each in current_context().per_request]
        self.by_request = [any(leaf is each for each in marked) for leaf in leaves]
        for leaf, by_request in zip(leaves, self.by_request, strict=True):
            rows = padded.requests if by_request else padded.tokens
            if leaf is not None and getattr(leaf, "shape", ())[:1] != (rows,):
                found = tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else type(leaf).__name__
                raise StepError(
                    "the forward function must return tensors with a row for each of its "
                    f"{padded.tokens} tokens, or if marked with attnreg.per_request, of its "
                    f"{padded.requests} requests; it returned {found}"
                    + ", marked"
                    * (leaf is not None and by_request)
                )
        self.leaves = [None if leaf is None else FirstRows(leaf) for leaf in leaves]

    def real_rows(self, step: PreparedStep) -> Leaves:
        # Aliases, so that a caller who reshapes one in place cannot spoil the view that is kept.
        # `data` makes one in half the time of `detach`.
        counts, by_request = (step.num_tokens, step.num_requests), self.by_request
        return [
            None if leaf is None else leaf[counts[by_request[index]]].data
            for index, leaf in enumerate(self.leaves)
        ]

    def nested(self, leaves: Leaves) -> Any:
        """As the forward function returned them."""
        return leaves[0] if self._is_bare else tree_unflatten(leaves, self._structure)

    def copied(self, step: PreparedStep) -> Any:
        return self.nested(
            [None if rows is None else rows.clone() for rows in self.real_rows(step)]
        )


class Outputs:
    """Buffers that all graphs write their results to, so that no graph keeps its own alive.

    Attributes:
        addresses: Of these buffers, and of those that a loop's graphs write their results to.
    """

    def __init__(self, tokens: int, requests: int, driver: Driver) -> None:
        self._driver = driver
        self._lent: Leaves = []
        # Only this thread borrows the buffers: a view of a result could not be moved for another.
        self._owner, self._has_threads = threading.get_ident(), False
        self._rows = (tokens, min(tokens, requests))
        self._buffers: dict[object, FirstRows] = {}
        self.addresses: set[int] = set()

    @property
    def nbytes(self) -> int:
        return sum(rows.tensor.nbytes for rows in self._buffers.values())

    def reclaim(self) -> None:
        """Call before a step. The owner may not have read its last result yet: move it."""
        if threading.get_ident() == self._owner or self._has_threads:
            return
        self._has_threads = True
        if self._lent:
            self._driver.start_step()
            for tensor in self._lent:
                if tensor is not None:
                    tensor.data = tensor.clone()
            self._lent, moved = [], self._driver.event()
            self._driver.record(moved)
            moved.synchronize()

    def forget(self) -> None:
        """No result is in use, so the owner may borrow the buffers again."""
        self._has_threads, self._lent = False, []

    def lend(self, result: Result, step: PreparedStep) -> Any:
        """A step's result. Once another thread has run a step, each gets memory of its own."""
        if self._has_threads:
            return result.copied(step)
        self._lent = result.real_rows(step)
        return result.nested(self._lent)

    def protected(self, value: Any) -> Any:
        """A copy, if this is an earlier result: a loop's first pass would overwrite it."""
        is_result = torch.is_tensor(value) and value.untyped_storage().data_ptr() in self.addresses
        return value.clone() if is_result else value

    def store(self, result: Result) -> None:
        """Point `result` at copies of its tensors. The first call allocates, so warm up with it."""
        for index, leaf in enumerate(result.leaves):
            if leaf is None:
                continue
            tensor, size = leaf.tensor, self._rows[result.by_request[index]]
            kind = (index, size, tensor.shape[1:], tensor.dtype)
            if kind not in self._buffers:
                with torch.inference_mode(False):
                    self._buffers[kind] = FirstRows(tensor.new_empty((size, *tensor.shape[1:])))
                self.addresses.add(self._buffers[kind].tensor.data_ptr())
            result.leaves[index] = rows = self._buffers[kind]
            rows.tensor[: len(tensor)].copy_(tensor)
