"""The sizes that a step is padded to. The device fills the padding in."""

from typing import NamedTuple

from attnreg._contract.step import StepShape
from attnreg._metadata.batch import CheckedBatch
from attnreg._specs.config import Config


class PaddedShape(NamedTuple):
    """A step's sizes, which all groups share.

    Attributes:
        step: What backends see. Outside full graphs, they see only the real rows.
        tokens: Rows that the model sees in a tensor with one for each token.
        requests: Likewise, for each request.
        ragged: Whether it runs as a ragged decode: with a mixed step's shape, on decode backends.
    """

    step: StepShape
    tokens: int
    requests: int
    ragged: bool = False

    @property
    def on_decode_backends(self) -> bool:
        return self.step.decode or self.ragged


def captured_shape(tokens: int, decode: bool, config: Config) -> StepShape:
    """A full graph's shape. A mixed one has room for a filler request."""
    requests = request_rows(tokens, decode, config) + (not decode)
    bound = config.query_len if decode else tokens
    return StepShape(tokens, requests, decode, bound, max(config.max_seq_len, bound), True)


def eager_shape(batch: CheckedBatch, tokens: int, decode: bool, config: Config) -> StepShape:
    """The shape of a step whose backends run outside any graph."""
    if batch.requests:
        bounds = batch.max_query_len, batch.max_seq_len
        return StepShape(batch.tokens, batch.requests, decode, *bounds, False)
    # Warm-up is an empty batch, and has to reach the backends' kernels.
    filler = min(tokens, config.query_len)
    return StepShape(filler, 1, decode and filler == config.query_len, filler, filler, False)


def request_rows(tokens: int, decode: bool, config: Config) -> int:
    """The most requests that a step of this many tokens can have."""
    return max(1, min(tokens // config.query_len if decode else tokens, config.max_seqs))
