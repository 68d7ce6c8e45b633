"""Draft tokens, guessed from a request's own text."""

import numpy as np

from attnreg._metadata.batch import IntArray

LONGEST_NGRAM = 3


def draft(tokens: IntArray, count: int) -> IntArray:
    """What followed the latest, longest earlier match of the last tokens.

    There are always `count`, so that every request fits the same decode graph: a short draft is
    repeated, and with no match the last token is.
    """
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    for back in range(1, min(LONGEST_NGRAM, len(tokens))):
        longer = ends[(ends >= back) & (tokens[ends - back] == tokens[-1 - back])]
        if not longer.size:
            break
        ends = longer
    start = ends[-1] + 1 if ends.size else len(tokens) - 1
    return np.resize(tokens[start : start + count], count)
