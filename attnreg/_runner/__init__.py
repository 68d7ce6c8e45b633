"""Putting the parts together: the runtimes and the runner. It also gathers their public names."""

from attnreg._compile.partition import Partition, Piece, partition
from attnreg._contract.backend import (
    AttentionBackend,
    AttentionCall,
    Backend,
    BackendContext,
    Mixer,
    StateCall,
)
from attnreg._contract.cache import Cache, KVCache
from attnreg._contract.driver import Driver, Event, Graph
from attnreg._contract.extras import AttentionExtras, IndexerCall, UpProjection
from attnreg._contract.recurrences import ConvCall, GatedDeltaCall, MambaCall, RecurrenceCall
from attnreg._contract.step import HostLengths, Step, StepShape, StepTensors
from attnreg._forward.latent import latent_attention, select_tokens
from attnreg._forward.merge import merge_attention
from attnreg._forward.ops import (
    attention,
    eagerly,
    last_tokens,
    per_request,
    recurrent,
    without_cache,
)
from attnreg._forward.recurrences import causal_conv, gated_delta, mamba1, mamba2
from attnreg._graphs.dispatch import GraphKey
from attnreg._graphs.drivers.recorded import RecordedDriver
from attnreg._graphs.drivers.stream import StreamDriver
from attnreg._graphs.drivers.watch import opaque
from attnreg._graphs.stats import Stats
from attnreg._metadata.batch import Batch, PaddedBatch
from attnreg._runner.group_runtime import GroupRuntime
from attnreg._runner.inputs import RequestInput, TokenInput
from attnreg._runner.loop import Loop
from attnreg._runner.prepared import PreparedStep
from attnreg._runner.runner import Runner
from attnreg._runner.runtime import Runtime

__all__ = [
    "AttentionBackend",
    "AttentionCall",
    "AttentionExtras",
    "Backend",
    "BackendContext",
    "Batch",
    "Cache",
    "ConvCall",
    "Driver",
    "Event",
    "GatedDeltaCall",
    "Graph",
    "GraphKey",
    "GroupRuntime",
    "HostLengths",
    "IndexerCall",
    "KVCache",
    "Loop",
    "MambaCall",
    "Mixer",
    "PaddedBatch",
    "Partition",
    "Piece",
    "PreparedStep",
    "RecordedDriver",
    "RecurrenceCall",
    "RequestInput",
    "Runner",
    "Runtime",
    "StateCall",
    "Stats",
    "Step",
    "StepShape",
    "StepTensors",
    "StreamDriver",
    "TokenInput",
    "UpProjection",
    "attention",
    "causal_conv",
    "eagerly",
    "gated_delta",
    "last_tokens",
    "latent_attention",
    "mamba1",
    "mamba2",
    "merge_attention",
    "opaque",
    "partition",
    "per_request",
    "recurrent",
    "select_tokens",
    "without_cache",
]
