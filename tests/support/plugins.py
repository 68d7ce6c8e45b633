"""Plugins made in code."""

from types import SimpleNamespace

import pytest

from attnreg import BackendInfo, Config, GraphSupport, Registry, Support, hookimpl
from attnreg_backends.reference import ReferenceBackend
from attnreg_plugins import state, triton

ATTENTION_KINDS = ("full", "sliding", "chunked", "mla")
_NO_INTERPRETER = triton.attnreg_unavailable(Config(device="cpu", dtype="float32")) or ""
IF_INTERPRETED = pytest.mark.skipif(bool(_NO_INTERPRETER), reason=_NO_INTERPRETER)
CPU_BACKENDS = ["reference", pytest.param("triton", marks=IF_INTERPRETED)]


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
