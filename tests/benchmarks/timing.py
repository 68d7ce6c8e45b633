"""Medians, in microseconds."""

import contextlib
import statistics
import time

import torch


def host_us(work, repeats=500, period=0):
    """Host time to queue `work` on an idle device. Calls start at least `period` seconds apart."""
    return _clocked(work, repeats, warm_up=20, wait=False, period=period)


def wall_us(work, repeats=30, warm_up=2):
    """From calling `work` on an idle device until the device has finished it."""
    return _clocked(work, repeats, warm_up, wait=True)


def sustained_us(work, steps=20):
    """Wall time a step when `work` is called again and again, as in a decode loop."""
    return wall_us(lambda: [work() for _ in range(steps)], repeats=7, warm_up=1) / steps


def _clocked(work, repeats, warm_up, wait, period=0):
    times, start = [], 0
    for _ in range(warm_up + repeats):
        torch.cuda.synchronize()
        while time.perf_counter() < start + period:
            pass
        start = time.perf_counter()
        work()
        if wait:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[warm_up:])


def captured(work, warm_up=2):
    """The replay of `work` as a CUDA graph, and what `work` returned in it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(warm_up):
            work()
    pool = torch.cuda.graph_pool_handle()
    try:
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, "relaxed"):
            result = work()
    except Exception:
        _recover(pool)
        raise
    return graph.replay, result


def _recover(pool):
    """A broken capture leaves the allocator and the random generator as if it were going on."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")


def check_close(name, actual, expected, tolerance):
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    if not error <= tolerance:
        raise AssertionError(f"{name} is wrong: relative error {error:.3g}, above {tolerance:.3g}")
