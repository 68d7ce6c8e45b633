"""Running a plan: dispatch, padding, metadata, capture and replay."""

from attnreg._runtime.backend import (
    AttentionBackend,
    AttentionCall,
    Backend,
    BackendContext,
    Mixer,
    StateCall,
)
from attnreg._runtime.batch import Batch
from attnreg._runtime.cache import Cache, KVCache
from attnreg._runtime.compile.partition import Partition, Piece, partition
from attnreg._runtime.dispatch import GraphKey
from attnreg._runtime.drivers.base import Driver
from attnreg._runtime.drivers.recorded import RecordedDriver
from attnreg._runtime.drivers.stream import StreamDriver
from attnreg._runtime.drivers.watch import opaque
from attnreg._runtime.ops import attention, eagerly, recurrent, without_cache
from attnreg._runtime.runner import Runner
from attnreg._runtime.runtime import PreparedStep, Runtime
from attnreg._runtime.stats import Stats
from attnreg._runtime.step import HostLengths, Step, StepShape, StepTensors
from attnreg._runtime.tensors import TokenInput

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
