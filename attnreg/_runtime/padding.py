"""Padding a batch's queries to the shape of its route."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from attnreg._runtime.batch import IntArray, Lengths
from attnreg._runtime.dispatch import GraphKey, Route
from attnreg._runtime.step import StepShape
from attnreg._specs.config import Config
from attnreg._specs.modes import GraphMode


@dataclass(slots=True)
class Frame:
    """The padded queries, which all groups share.

    Attributes:
        model_tokens: Rows that the model sees. Outside full graphs, backends see only real ones.
    """

    lengths: Lengths
    shape: StepShape
    model_tokens: int

    def padding(self) -> IntArray:
        """The query length of each padding request."""
        shape, lengths = self.shape, self.lengths
        padding = np.zeros(shape.requests - len(lengths.query), np.int64)
        if shape.decode:
            padding.fill(shape.max_query_len)
        else:
            padding[:1] = shape.tokens - len(lengths.positions)
        return padding


class Padder:
    def __init__(self, config: Config, keys: Iterable[GraphKey]) -> None:
        self._query_len = config.query_len
        full = (key for key in keys if key.mode is GraphMode.FULL)
        self._shapes: dict[GraphKey | None, StepShape] = {key: _shape(key, config) for key in full}

    def pad(self, lengths: Lengths, route: Route, decode: bool) -> Frame:
        shape = self._shapes.get(route.key) or self._eager_shape(lengths, route.tokens, decode)
        return Frame(lengths, shape, route.tokens)

    def _eager_shape(self, lengths: Lengths, size: int, decode: bool) -> StepShape:
        if requests := len(lengths.query):
            tokens, longest_query = len(lengths.positions), lengths.longest_query
            return StepShape(tokens, requests, decode, longest_query, lengths.longest, False)
        # Warm-up is an empty batch, and has to reach the backends' kernels.
        filler = min(size, self._query_len)
        return StepShape(filler, 1, decode and filler == self._query_len, filler, filler, False)


def _shape(key: GraphKey, config: Config) -> StepShape:
    """A full graph's shape. A mixed one has room for a filler request."""
    tokens, query_len = key.tokens, config.query_len
    requests = tokens // query_len if key.decode else min(tokens, config.max_seqs) + 1
    bound = query_len if key.decode else tokens
    return StepShape(tokens, requests, key.decode, bound, max(config.max_seq_len, bound), True)
