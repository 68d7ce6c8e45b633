"""Draft tokens, guessed from a request's own text."""

import numpy as np

from attnreg._metadata.batch import IntArray

LONGEST_NGRAM = 3


def draft(tokens: IntArray, count: int) -> IntArray:
    """Up to `count` tokens that followed the longest earlier match of the last tokens.

    Of several matches, it takes the latest that has `count` after it, or else the earliest.
    """
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    for back in range(1, min(LONGEST_NGRAM, len(tokens))):
        longer = ends[(ends >= back) & (tokens[ends - back] == tokens[-1 - back])]
        if not longer.size:
            break
        ends = longer
    if not ends.size:
        return tokens[:0]
    start = 1 + ends[ends + count < len(tokens)].max(initial=ends[0])
    return tokens[start : start + count]
