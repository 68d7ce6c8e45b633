"""A registry of attention backends for LLM inference, with graph capture and replay.

Importing this package and resolving a plan load no torch. The runtime's names load it on first use.
"""

import importlib.metadata
from typing import TYPE_CHECKING

from attnreg._errors import (
    AttnregError,
    AttnregWarning,
    CaptureError,
    ConfigError,
    HostReadError,
    ModelError,
    PlanError,
    PluginError,
    StepError,
    VerificationError,
)
from attnreg._registry.hooks import hookimpl
from attnreg._registry.plugin import Plugin
from attnreg._registry.registry import Registry
from attnreg._resolver.groups import Choice, Downgrade, Group, Offer, Rejection
from attnreg._resolver.measurements import Measurements, Slowdowns
from attnreg._resolver.plan import NoBackendError, Plan
from attnreg._resolver.resolve import resolve
from attnreg._specs.config import Config
from attnreg._specs.device import Device
from attnreg._specs.entry_points import LoadFailure
from attnreg._specs.layers import AttentionSpec, Indexer, Latent, Layer, Spec, StateSpec
from attnreg._specs.modes import GraphMode, GraphSupport, resolve_mode
from attnreg._specs.platforms import Platform
from attnreg._specs.recurrences import CausalConv, GatedDelta, Mamba1, Mamba2, Recurrence
from attnreg._specs.report import BackendInfo, CacheLayout, Need, Padding, Refusal, Support
from attnreg._specs.state_tensor import StateTensor
from attnreg._versions import TESTED_VERSIONS, warn_if_untested

if TYPE_CHECKING:
    __version__: str

    from attnreg._runner import (
        AttentionBackend,
        AttentionCall,
        AttentionExtras,
        Backend,
        BackendContext,
        Batch,
        Cache,
        ConvCall,
        Driver,
        Event,
        GatedDeltaCall,
        Graph,
        GraphKey,
        GroupRuntime,
        HostLengths,
        IndexerCall,
        KVCache,
        Loop,
        MambaCall,
        Mixer,
        PaddedBatch,
        Partition,
        Piece,
        PreparedStep,
        RecordedDriver,
        RecurrenceCall,
        RequestInput,
        Runner,
        Runtime,
        StateCall,
        Stats,
        Step,
        StepShape,
        StepTensors,
        StreamDriver,
        TokenInput,
        UpProjection,
        attention,
        causal_conv,
        eagerly,
        gated_delta,
        last_tokens,
        latent_attention,
        mamba1,
        mamba2,
        merge_attention,
        opaque,
        partition,
        per_request,
        recurrent,
        select_tokens,
        without_cache,
    )
else:

    def __getattr__(name: str) -> object:
        if name in ("bench", "hf", "kit"):
            return importlib.import_module(f"attnreg.{name}")
        if name == "__version__":
            return importlib.metadata.version("attnreg")
        if name not in __all__:
            raise AttributeError(f"module 'attnreg' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module("attnreg._runner"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "bench", "hf", "kit"]


__all__ = [
    "TESTED_VERSIONS",
    "AttentionBackend",
    "AttentionCall",
    "AttentionExtras",
    "AttentionSpec",
    "AttnregError",
    "AttnregWarning",
    "Backend",
    "BackendContext",
    "BackendInfo",
    "Batch",
    "Cache",
    "CacheLayout",
    "CaptureError",
    "CausalConv",
    "Choice",
    "Config",
    "ConfigError",
    "ConvCall",
    "Device",
    "Downgrade",
    "Driver",
    "Event",
    "GatedDelta",
    "GatedDeltaCall",
    "Graph",
    "GraphKey",
    "GraphMode",
    "GraphSupport",
    "Group",
    "GroupRuntime",
    "HostLengths",
    "HostReadError",
    "Indexer",
    "IndexerCall",
    "KVCache",
    "Latent",
    "Layer",
    "LoadFailure",
    "Loop",
    "Mamba1",
    "Mamba2",
    "MambaCall",
    "Measurements",
    "Mixer",
    "ModelError",
    "Need",
    "NoBackendError",
    "Offer",
    "PaddedBatch",
    "Padding",
    "Partition",
    "Piece",
    "Plan",
    "PlanError",
    "Platform",
    "Plugin",
    "PluginError",
    "PreparedStep",
    "RecordedDriver",
    "Recurrence",
    "RecurrenceCall",
    "Refusal",
    "Registry",
    "Rejection",
    "RequestInput",
    "Runner",
    "Runtime",
    "Slowdowns",
    "Spec",
    "StateCall",
    "StateSpec",
    "StateTensor",
    "Stats",
    "Step",
    "StepError",
    "StepShape",
    "StepTensors",
    "StreamDriver",
    "Support",
    "TokenInput",
    "UpProjection",
    "VerificationError",
    "attention",
    "causal_conv",
    "eagerly",
    "gated_delta",
    "hookimpl",
    "last_tokens",
    "latent_attention",
    "mamba1",
    "mamba2",
    "merge_attention",
    "opaque",
    "partition",
    "per_request",
    "recurrent",
    "resolve",
    "resolve_mode",
    "select_tokens",
    "warn_if_untested",
    "without_cache",
]
