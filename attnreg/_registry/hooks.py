"""The hooks that a plugin implements. A plugin holds one backend."""

from typing import Any

import pluggy

from attnreg._specs.config import Config
from attnreg._specs.layers import Spec
from attnreg._specs.report import BackendInfo, Refusal, Support

PROJECT = "attnreg"
REQUIRED = ("attnreg_backend", "attnreg_report", "attnreg_build")

hookimpl = pluggy.HookimplMarker(PROJECT)
"""Marks a function as one of a plugin's hooks."""

_hookspec = pluggy.HookspecMarker(PROJECT)(firstresult=True)


@_hookspec
def attnreg_backend() -> BackendInfo | None:
    """Name the backend and bound what it does."""


@_hookspec
def attnreg_report(config: Config, spec: Spec) -> Support | Refusal | None:
    """Say how the backend would serve one KV group, or give every reason why it cannot.

    A pure function of its arguments that imports no torch and no kernel. It is asked only about
    the kinds and platforms that the backend lists.
    """


@_hookspec
def attnreg_unavailable(config: Config) -> str | None:
    """Say why the backend cannot run on this machine and what would mend that, or return `None`.

    Asked only for a detected device, and only of a backend that could be chosen. May import.
    """


@_hookspec
def attnreg_build(context: Any) -> Any:
    """Import the kernels and return a `Backend` for the `BackendContext`."""


@_hookspec
def attnreg_driver(platform: str) -> Any:
    """Return a graph `Driver` for a listed platform that has none of its own, or `None`."""
