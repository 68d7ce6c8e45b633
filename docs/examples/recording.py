"""The capture that an engine would have of its own: a CUDA graph, or its stand-in on the CPU."""

import torch
from tiny_transformer import DEVICE

import attnreg

POOL = torch.cuda.graph_pool_handle() if DEVICE == "cuda" else None


def record(function):
    """A graph of `function()`, and the tensor in which each replay leaves its result."""
    function()  # kernels cannot be compiled during a capture, so warm up
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=POOL):
            output = function()
        return graph, output
    driver = attnreg.RecordedDriver()
    driver.begin()
    output = function()
    return driver.end(), output
