"""A vLLM engine in a process of its own, so that several can start at once on one GPU."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from tests.support.serving import started, with_scales

_lifetime = contextlib.ExitStack()
_engines = []


class RemoteEngine:
    """Starts without waiting. `scales` are an fp8 cache's, and `options` are `vllm.LLM`'s."""

    def __init__(self, model, environment=None, scales=None, **options):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._pool.submit(_start, model, environment or {}, scales, options)

    def call(self, function, *args):
        """`function(llm, *args)`, in the engine's process."""
        self._started.result()
        return self._pool.submit(_call, function, args).result()

    def close(self):
        """This does not wait either."""
        self._pool.submit(_stop)
        self._pool.shutdown(wait=False)


def _start(model, environment, scales, options):
    os.environ.update(environment, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    with with_scales(*scales) if scales else contextlib.nullcontext():
        _engines.append(_lifetime.enter_context(started(model, **options)))


def _call(function, args):
    return function(_engines[0], *args)


def _stop():
    _lifetime.close()
