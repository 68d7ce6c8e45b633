"""A vLLM engine in a process of its own, so that several can start at once on one GPU."""

import contextlib
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor

from tests.support.serving import started, with_scales

_lifetime = contextlib.ExitStack()
_engines = []


class RemoteEngine:
    """Starts without waiting. `scales` are an fp8 cache's, and `options` are `vllm.LLM`'s.

    One that is `held` only imports vLLM, and starts at its first call.
    """

    def __init__(self, model, environment=None, scales=None, held=False, **options):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid)
        self._imported = self._pool.submit(_import, environment or {})
        self._settings, self._started = (model, scales, options), None
        if not held:
            self._start()

    def _start(self):
        self._started = self._started or self._pool.submit(_start, *self._settings)
        return self._started

    def call(self, function, *args):
        """`function(llm, *args)`, in the engine's process."""
        self._imported.result()
        self._start().result()
        return self._pool.submit(_call, function, args).result()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        """Ends the process even if it hangs, and returns when its memory is free."""
        if not self._pid.exception():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid.result(), signal.SIGKILL)
        self._pool.shutdown()


def _import(environment):
    os.environ.update(environment, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    from vllm import LLM  # noqa: F401


def _start(model, scales, options):
    with with_scales(*scales) if scales else contextlib.nullcontext():
        _engines.append(_lifetime.enter_context(started(model, **options)))


def _call(function, args):
    return function(_engines[0], *args)
