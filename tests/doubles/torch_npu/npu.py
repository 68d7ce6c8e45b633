"""Streams, events, graphs and task groups.

Work runs as soon as it can, but the host knows that only once it has synchronised.
"""

import contextlib
import weakref
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import torch

import attnreg


class Violation(RuntimeError):
    """One of the vendor's rules was broken."""


def require(condition, rule):
    if not condition:
        raise Violation(rule)


class Stream:
    device = torch.device("cpu")

    def __init__(self, device=None):
        self.replays = 0
        self.follows = Counter()  # other streams' replays that its work comes after

    def wait_stream(self, stream):
        _require_not_stalled(stream)
        self.follows[stream] = stream.replays
        state.unannounced.discard(stream)

    def synchronize(self):
        _require_not_stalled(self)
        state.finished[self] = self.replays


class State:
    def __init__(self):
        self.default_stream = self.stream = Stream()
        self.finished = Counter()  # by stream, the replays that the host knows to be over
        self.graphs, self.max_graphs = weakref.WeakSet(), 2048
        self.capturing = self.stalled = None  # graphs
        self.section = None
        self.unannounced = set()  # streams with an update whose event was set already
        self.head_sizes = ()  # (128, 192) for a CANN that takes only the documented ones
        self.counts = Counter()


state = State()
utils = SimpleNamespace(get_cann_version=lambda module="CANN": "9.1.0")


def _require_not_stalled(stream):
    stalled = state.stalled and state.stalled.stream is stream
    require(not stalled, "this would hang: a replay waits for an event that nothing has recorded")


class Event:
    def __init__(self):
        self._stream = None

    def record(self, stream=None):
        self._stream = stream or state.stream
        self._replays = self._stream.replays

    def synchronize(self):
        if self._stream:
            if self._replays == self._stream.replays:
                _require_not_stalled(self._stream)
            state.finished |= {self._stream: self._replays}


class ExternalEvent:
    def __init__(self):
        self.recorded = False

    def wait(self, stream=None):
        _capturing_on(stream or state.stream).waits.append(self)

    def reset(self, stream=None):
        _capturing_on(stream or state.stream).resets.append(self)

    def record(self, stream=None):
        require(not state.section, "an event was recorded before its update had ended")
        if self.recorded:
            state.unannounced.add(stream or state.stream)
        self.recorded = True
        if state.stalled:
            state.stalled.run_if_released()


class NPUGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        require(state.stream is not state.default_stream, "capture needs a non-default stream")
        require(not state.capturing, "a capture is already under way")
        require(len(state.graphs) < state.max_graphs, "error code is 207008")
        state.graphs.add(self)
        self.stream, self.waits, self.resets = state.stream, [], []
        self.last_run = (self.stream, 0)
        self._recorder = attnreg.RecordedDriver()
        self._recorder.begin()
        state.capturing = self

    def capture_end(self):
        self._recording, state.capturing = self._recorder.end(), None
        require(not state.section, "a task group was left open")
        require(self.waits == self.resets, "each captured wait needs a reset after it")

    def replay(self):
        require(not state.capturing, "a graph cannot replay during a capture")
        require(not state.unannounced, "an earlier record lets the replay overtake its update")
        _require_not_stalled(state.stream)
        self.stream, state.stalled = state.stream, self
        self.stream.replays += 1
        self.run_if_released()

    def run_if_released(self):
        if all(event.recorded for event in self.waits):
            state.stalled, self.last_run = None, (self.stream, self.stream.replays)
            for event in self.resets:
                event.recorded = False
            state.counts["replays"] += 1
            self._recording.replay()


@dataclass
class Handle:
    """A captured task. Only a completed update replaces its call."""

    graph: weakref.ref
    call: object = None

    def run(self):
        self.call.run()


@dataclass
class Section:
    """An open task group or update, with the calls issued in it."""

    stream: Stream
    handle: Handle
    is_update: bool
    calls: list


def _capturing_on(stream):
    graph = state.capturing
    require(graph and graph.stream is stream, "the stream is not capturing")
    return graph


def _open(stream, handle, is_update):
    require(not state.section, "task groups and updates cannot nest")
    require(stream is state.stream, "the stream must be the current one")
    state.section = Section(stream, handle, is_update, [])


def _close(stream, is_update):
    section, state.section = state.section, None
    paired = section and (section.stream, section.is_update) == (stream, is_update)
    require(paired, "begin and end must pair up on one stream")
    require(len(section.calls) == 1, "a task group or an update holds exactly one call")
    return section.handle, section.calls[0]


def graph_task_group_begin(stream):
    _open(stream, Handle(weakref.ref(_capturing_on(stream))), is_update=False)


def graph_task_group_end(stream):
    handle, handle.call = _close(stream, is_update=False)
    attnreg.opaque(handle.run)
    return handle


def graph_task_update_begin(stream, handle):
    require(not state.capturing, "an update needs a stream that is not capturing")
    require(isinstance(handle, Handle) and handle.graph(), "the handle is not a live graph's")
    blocked = state.stalled and state.stalled.stream is stream
    require(not blocked, "this would hang: the update is queued behind the replay that awaits it")
    ran_on, replay = handle.graph().last_run
    ordered = ran_on is stream or replay <= max(state.finished[ran_on], stream.follows[ran_on])
    require(ordered, "the update is not ordered after the graph's previous replay")
    _open(stream, handle, is_update=True)


def graph_task_update_end(stream):
    handle, call = _close(stream, is_update=True)
    same = call.addresses == handle.call.addresses
    require(same, "an update must keep the query, the output and the workspace")
    handle.call = call
    state.counts["updates"] += 1


def current_stream(device=None):
    return state.stream


def is_current_stream_capturing():
    return bool(state.capturing) and state.capturing.stream is state.stream


@contextlib.contextmanager
def stream(stream):
    previous, state.stream = state.stream, stream
    try:
        yield
    finally:
        state.stream = previous


def device(device):
    return contextlib.nullcontext()


def synchronize(device=None):
    require(not state.capturing, "the host cannot wait during a capture")
    for graph in state.graphs:
        graph.stream.synchronize()


def graph_pool_handle():
    return (0, 1)


def empty_cache():
    pass
