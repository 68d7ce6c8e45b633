"""Padding a batch's queries to the shape of its route."""

from typing import NamedTuple

import numpy as np

from attnreg._contract.step import StepShape
from attnreg._graphs.dispatch import GraphKey, Route
from attnreg._metadata.batch import IntArray, Lengths
from attnreg._specs.config import Config
from attnreg._specs.modes import GraphMode


class Frame(NamedTuple):
    """A padded step's sizes, which all groups share.

    Attributes:
        model_tokens: Rows that the model sees. Outside full graphs, backends see only real ones.
        requests: Real requests.
        tokens: Real tokens.
    """

    shape: StepShape
    model_tokens: int
    requests: int
    tokens: int

    @classmethod
    def of(cls, lengths: Lengths, route: Route, decode: bool, config: Config) -> "Frame":
        if route.key and route.mode is GraphMode.FULL:
            shape = _captured_shape(route.key, config)
        else:
            shape = _eager_shape(lengths, route.tokens, decode, config)
        return cls(shape, route.tokens, lengths.requests, lengths.tokens)

    def padding(self) -> IntArray:
        """The query length of each padding request."""
        shape = self.shape
        padding = np.zeros(shape.requests - self.requests, np.int64)
        if shape.decode:
            padding.fill(shape.max_query_len)
        else:
            padding[:1] = shape.tokens - self.tokens
        return padding


def _captured_shape(key: GraphKey, config: Config) -> StepShape:
    """A full graph's shape. A mixed one has room for a filler request."""
    tokens, query_len = key.tokens, config.query_len
    requests = tokens // query_len if key.decode else min(tokens, config.max_seqs) + 1
    bound = query_len if key.decode else tokens
    return StepShape(tokens, requests, key.decode, bound, max(config.max_seq_len, bound), True)


def _eager_shape(lengths: Lengths, size: int, decode: bool, config: Config) -> StepShape:
    if lengths.requests:
        bounds = lengths.longest_query, lengths.longest
        return StepShape(lengths.tokens, lengths.requests, decode, *bounds, False)
    # Warm-up is an empty batch, and has to reach the backends' kernels.
    filler = min(size, config.query_len)
    return StepShape(filler, 1, decode and filler == config.query_len, filler, filler, False)
