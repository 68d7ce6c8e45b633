"""The device's time for a piece of work."""

import statistics
import time
from collections.abc import Callable

import torch

REPEATS = 15


def device_us(
    work: Callable[[], object], device: torch.device | str = "cuda", most_seconds: float = 1.0
) -> float:
    """The median time of `work`, in microseconds.

    Slow work, such as an interpreted kernel, is repeated only for `most_seconds`.
    """
    device = torch.device(device)
    once = _by_the_clock if device.type == "cpu" else _by_events
    times, deadline = [once(work, device)], time.perf_counter() + most_seconds
    while len(times) < REPEATS and time.perf_counter() + times[-1] / 1e6 < deadline:
        times.append(once(work, device))
    return statistics.median(times)


def _by_events(work: Callable[[], object], device: torch.device) -> float:
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    stream = torch.accelerator.current_stream(device)
    work()  # keeps the device busy while the host queues the run that is timed
    start.record(stream)
    work()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _by_the_clock(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e6
