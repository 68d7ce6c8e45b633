"""Running a plan: dispatch, padding, metadata, capture and replay."""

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
from attnreg._contract.driver import Driver
from attnreg._contract.step import HostLengths, Step, StepShape, StepTensors
from attnreg._forward.ops import attention, eagerly, recurrent, without_cache
from attnreg._graphs.dispatch import GraphKey
from attnreg._graphs.drivers.recorded import RecordedDriver
from attnreg._graphs.drivers.stream import StreamDriver
from attnreg._graphs.drivers.watch import opaque
from attnreg._graphs.stats import Stats
from attnreg._metadata.batch import Batch
from attnreg._runner.runner import Runner
from attnreg._runner.runtime import PreparedStep, Runtime
from attnreg._runner.tensors import TokenInput

__all__ = [
    "AttentionBackend",
    "AttentionCall",
    "Backend",
    "BackendContext",
    "Batch",
    "Cache",
    "Driver",
    "GraphKey",
    "HostLengths",
    "KVCache",
    "Mixer",
    "Partition",
    "Piece",
    "PreparedStep",
    "RecordedDriver",
    "Runner",
    "Runtime",
    "StateCall",
    "Stats",
    "Step",
    "StepShape",
    "StepTensors",
    "StreamDriver",
    "TokenInput",
    "attention",
    "eagerly",
    "opaque",
    "partition",
    "recurrent",
    "without_cache",
]
