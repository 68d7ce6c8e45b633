"""Captured FIA calls whose host arguments can be changed between replays.

FIA consumes its lengths on the host, when the call is issued, so a graph would repeat those of
its capture for ever. Each call is therefore captured as a task, and issued again before a replay.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch_npu

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Task:
    """One layer's call in one graph.

    Attributes:
        arguments: All but the lengths. An update must repeat them, and they must stay alive.
        updated: The graph waits for this just before the call.
    """

    arguments: Arguments
    handle: Any
    updated: Any

    @classmethod
    def capture(cls, arguments: Arguments, lengths: Arguments) -> Self:
        npu = torch_npu.npu
        stream, updated = npu.current_stream(), npu.ExternalEvent()
        updated.wait(stream)
        updated.reset(stream)
        npu.graph_task_group_begin(stream)
        try:
            torch_npu.npu_fused_infer_attention_score.out(**arguments, **lengths)
        finally:
            handle = npu.graph_task_group_end(stream)
        return cls(arguments, handle, updated)


class Updater:
    """Rebinds tasks on a stream of its own."""

    def __init__(self) -> None:
        self._stream, self._idle = torch_npu.npu.Stream(), torch_npu.npu.Event()

    def update(self, tasks: Sequence[Task], lengths: Arguments) -> None:
        """Give `tasks` new lengths, and release their graph's next replay."""
        npu, stream = torch_npu.npu, self._stream
        # A replay that is still running would see the new lengths.
        self._idle.record()
        self._idle.synchronize()
        with npu.stream(stream):
            for task in tasks:
                npu.graph_task_update_begin(stream, task.handle)
                try:
                    torch_npu.npu_fused_infer_attention_score.out(**task.arguments, **lengths)
                finally:
                    npu.graph_task_update_end(stream)
                task.updated.record(stream)
        # A step that was loaded and never replayed has left the events set.
        npu.current_stream().wait_stream(stream)
