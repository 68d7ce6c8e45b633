"""Padding a batch's queries to the shape of its route."""

from dataclasses import dataclass

import numpy as np

from attnreg._runtime.batch import IntArray, Lengths
from attnreg._runtime.dispatch import Route
from attnreg._runtime.step import StepShape
from attnreg._specs.config import Config
from attnreg._specs.modes import GraphMode


@dataclass(slots=True)
class Frame:
    """The padded queries, which all groups share.

    Attributes:
        model_tokens: Rows that the model sees. Outside full graphs, backends see only real ones.
        padding: The query length of each padding request.
    """

    lengths: Lengths
    shape: StepShape
    model_tokens: int
    padding: IntArray


def pad(lengths: Lengths, route: Route, decode: bool, config: Config) -> Frame:
    requests, tokens = len(lengths.query), len(lengths.positions)
    query_len, size = config.query_len, route.tokens
    if route.key and route.key.mode is GraphMode.FULL:
        decode = route.key.decode
        rows = size // query_len if decode else min(size, config.max_seqs) + 1
        bound = query_len if decode else size
        shape = StepShape(size, rows, decode, bound, max(config.max_seq_len, bound), True)
    elif requests:
        shape = StepShape(tokens, requests, decode, lengths.longest_query, lengths.longest, False)
    else:
        # Warm-up is an empty batch, and has to reach the backends' kernels.
        filler = min(size, query_len)
        shape = StepShape(filler, 1, decode and filler == query_len, filler, filler, False)

    padding = np.zeros(shape.requests - requests, np.int64)
    if shape.decode:
        padding += query_len
    else:
        padding[:1] = shape.tokens - tokens
    return Frame(lengths, shape, size, padding)
