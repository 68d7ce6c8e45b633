"""From a checked batch to a prepared step: its graph, and its padded shape."""

from dataclasses import dataclass, field

from attnreg._errors import StepError
from attnreg._graphs.dispatch import Dispatcher, GraphKey, Route
from attnreg._metadata.batch import Batch, CheckedBatch
from attnreg._metadata.padding import PaddedShape, captured_shape, eager_shape, request_rows
from attnreg._resolver.groups import take_ragged_decodes
from attnreg._resolver.plan import Plan
from attnreg._runner.ranks import DataParallel
from attnreg._specs.modes import GraphMode


@dataclass(slots=True)
class PreparedStep:
    """A batch that has been checked and dispatched.

    It shares no memory with the batch, but for a page table on the device that came with `rows`.

    Attributes:
        mode: `FULL`, `PIECEWISE` or `NONE`.
        key: The graph to replay, or `None`.
        num_tokens: Real tokens.
        padded_tokens: Rows that the model sees.
        variant: The batch's.
        reason: Why the step is eager, was kept out of a full graph, or waits for the device.
        num_requests: Real requests.
        padded_requests: Rows that the model sees in a tensor with one for each request.
    """

    mode: GraphMode
    key: GraphKey | None
    num_tokens: int
    padded_tokens: int
    variant: str | None
    reason: str | None
    num_requests: int
    padded_requests: int
    _batch: CheckedBatch = field(repr=False, compare=False)
    _shape: PaddedShape = field(repr=False)
    _preparer: "StepPreparer" = field(repr=False)


class StepPreparer:
    """Makes one runtime's steps. It touches no device.

    Attributes:
        keys: Every graph that steps may be dispatched to.
        takes_ragged: Whether the decode backends serve ragged decodes.
    """

    def __init__(self, plan: Plan, peers: DataParallel | None) -> None:
        self._plan, self._peers, config = plan, peers, plan.config
        self._dispatcher = Dispatcher(plan)
        self.keys = self._dispatcher.keys
        self.takes_ragged = bool(config.speculative_tokens) and take_ragged_decodes(plan.groups)
        self._full_shapes = {
            key: PaddedShape(
                captured_shape(key.tokens, key.decode, config),
                key.tokens,
                request_rows(key.tokens, key.decode, config),
                key.ragged,
            )
            for key in self.keys
            if key.mode is GraphMode.FULL
        }

    def for_batch(self, batch: Batch, checked: CheckedBatch) -> PreparedStep:
        # Decode kernels may write and read in one pass, which a shared page would race with.
        decode = checked.decode and not checked.shares_pages
        ragged = checked.ragged_decode and self.takes_ragged and not checked.shares_pages
        dispatch, veto = self._dispatcher.dispatch, batch.no_full_graph
        if self._peers:
            agreed = self._peers.agree(checked.tokens, decode, ragged, veto)
            route = dispatch(*agreed, batch.variant)
            # A collective may take rows by request, so an eager step pads those alike too.
            rows = request_rows(route.tokens, False, self._plan.config)
        else:
            route, rows = dispatch(checked.tokens, decode, ragged, veto, batch.variant), 0
        if not decode and self._plan.decode_sizes:
            route = self._explain_miss(checked, route)
        return self.on_route(checked, route, decode, ragged, batch.variant, rows)

    def for_capture(self, key: GraphKey, checked: CheckedBatch, eager: bool) -> PreparedStep:
        is_of_kind = checked.decode or (key.ragged and checked.ragged_decode)
        is_misfit = (key.decode or key.ragged) and (checked.shares_pages or not is_of_kind)
        if checked.tokens > key.tokens or is_misfit:
            raise StepError(f"the batch does not fit {key}")
        route = Route(None if eager else key, key.tokens)
        rows = request_rows(key.tokens, key.decode, self._plan.config)
        return self.on_route(checked, route, key.decode, key.ragged, key.variant, rows)

    def on_route(
        self,
        batch: CheckedBatch,
        route: Route,
        decode: bool,
        ragged: bool,
        variant: str | None,
        rows: int = 0,
    ) -> PreparedStep:
        key, tokens, reason = route
        shape = self._full_shapes.get(key) if key else None
        if shape is None:
            config = self._plan.config
            rows = request_rows(tokens, False, config) if key else rows or batch.requests or 1
            shape = PaddedShape(eager_shape(batch, tokens, decode, config), tokens, rows, ragged)
        mode = key.mode if key else GraphMode.NONE
        return PreparedStep(
            mode,
            key,
            batch.tokens,
            tokens,
            variant,
            reason,
            batch.requests,
            shape.requests,
            batch,
            shape,
            self,
        )

    def _explain_miss(self, batch: CheckedBatch, route: Route) -> Route:
        """A step that an engine would call a decode says why it has no decode graph."""
        has_ragged = batch.ragged_decode and self._plan.ragged_sizes
        if batch.decode or (has_ragged and batch.shares_pages):
            return route._replace(reason="one request reads a page that another writes")
        is_full = route.key and route.key.mode is GraphMode.FULL
        if batch.ragged_decode and not (has_ragged or is_full):
            tokens = self._plan.config.query_len
            return route._replace(reason=f"not every request of a decode brings {tokens} tokens")
        return route
