"""Plugins made in code."""

from types import SimpleNamespace

import pytest
import torch

from attnreg import BackendInfo, Config, GraphSupport, KVCache, Registry, Support, hookimpl
from attnreg_backends.reference import ReferenceBackend
from attnreg_plugins import state, triton

ATTENTION_KINDS = ("full", "sliding", "chunked", "mla")
_NO_INTERPRETER = triton.attnreg_unavailable(Config(device="cpu", dtype="float32")) or ""
IF_INTERPRETED = pytest.mark.skipif(bool(_NO_INTERPRETER), reason=_NO_INTERPRETER)
CPU_BACKENDS = ["reference", pytest.param("triton", marks=IF_INTERPRETED)]


class WritesAsItAttends(ReferenceBackend):
    """In a decode, each request sees its own new keys and values, and no other request's."""

    def forward(self, metadata, step, call):
        if not step.shape.decode:
            return super().forward(metadata, step, call)
        length, pages = step.shape.max_query_len, (call.cache.keys, call.cache.values)
        for start in range(0, step.shape.tokens, length):
            own = slice(start, start + length)
            slots, cache = step.slot_mapping[own], KVCache(*(each.clone() for each in pages))
            where = (slots // self.context.page_size, slots % self.context.page_size)
            cache.keys[where], cache.values[where] = call.key[own], call.value[own]
            out = torch.empty_like(call.out)
            self.attend(metadata, step, call._replace(cache=cache, out=out))
            call.out[own] = out[own]
        return self.write(metadata, step, call)


def make_plugin(name, report=None, *, build=ReferenceBackend, unavailable=None, **info):
    """`report` is a Support or a Refusal, or a function of config and spec that gives one."""
    report = report or Support(GraphSupport.ALWAYS, "made for a test")
    info = {"summary": "made for a test", "contract": 1, "kinds": ATTENTION_KINDS, **info}
    hooks = {
        "attnreg_backend": lambda: BackendInfo(name=name, **info),
        "attnreg_report": lambda config, spec: report(config, spec) if callable(report) else report,
        "attnreg_unavailable": lambda: unavailable() if callable(unavailable) else unavailable,
        "attnreg_build": lambda context: build(context),
    }
    return SimpleNamespace(**{hook: hookimpl(function) for hook, function in hooks.items()})


def registry_of(*plugins):
    return Registry([*plugins, state])
