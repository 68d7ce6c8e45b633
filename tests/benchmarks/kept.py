"""What takes minutes to start, and so is kept for all the cases of a topic."""

import contextlib
import functools
import gc
import traceback

import torch

lifetime = contextlib.ExitStack()


def once(make):
    """Keeps each result until `release`. What has failed is not tried again either."""
    results, failures = {}, {}

    @functools.wraps(make)
    def kept(*args):
        if args not in results and args not in failures:
            try:
                results[args] = make(*args)
            except Exception:
                failures[args] = traceback.format_exc()  # its frames would hold their tensors
            lifetime.callback((results if args in results else failures).pop, args)
        if args in failures:
            raise RuntimeError(f"{make.__name__} failed:\n{failures[args]}")
        return results[args]

    return kept


def release():
    try:
        lifetime.close()
    finally:
        gc.collect()
        torch.cuda.empty_cache()
