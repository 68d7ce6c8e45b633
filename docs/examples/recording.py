"""The capture that an engine would have of its own: a CUDA graph, or its stand-in on the CPU."""

import torch
from tiny_transformer import DEVICE

import attnreg


def new_pool():
    """Memory for one engine's graphs. Once they are all gone, torch cannot use it for others."""
    return torch.cuda.graph_pool_handle() if DEVICE == "cuda" else None


def record(function, pool):
    """A graph of `function()`, and the tensor in which each replay leaves its result."""
    function()  # kernels cannot be compiled during a capture, so warm up
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            output = function()
        return graph, output
    driver = attnreg.RecordedDriver()
    driver.begin()
    output = function()
    return driver.end(), output
