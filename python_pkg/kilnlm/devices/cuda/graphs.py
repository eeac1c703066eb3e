"""Builds a chain of launches as a CUDA graph.

Nodes are added one by one. Capturing a stream instead would fail if any other thread synchronised the context.
"""

import ctypes
from collections.abc import Iterable
from typing import Any, NamedTuple

from cuda.bindings import driver

from kilnlm.devices.cuda.card import checked


class Node(NamedTuple):
    function: Any
    threads: int
    grid: tuple[int, int]
    addresses: tuple[int, ...]


def build_graph(launches: Iterable[Node], overlap: bool) -> Any:
    """With `overlap`, a launch may start before the last one ends, and its kernel waits for its inputs itself."""
    graph, edge = checked(driver.cuGraphCreate(0)), driver.CUgraphEdgeData()
    if overlap:
        edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    try:
        nodes = [checked(driver.cuGraphAddKernelNode(graph, None, 0, _parameters(launch))) for launch in launches]
        if count := len(nodes[1:]):
            checked(driver.cuGraphAddDependencies(graph, nodes[:-1], nodes[1:], [edge] * count, count))
        return checked(driver.cuGraphInstantiate(graph, 0))
    finally:
        driver.cuGraphDestroy(graph)


def _parameters(launch: Node) -> Any:
    parameters = driver.CUDA_KERNEL_NODE_PARAMS()
    parameters.func = launch.function
    parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = *launch.grid, 1
    parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = launch.threads, 1, 1
    parameters.kernelParams = launch.addresses, (ctypes.c_void_p,) * len(launch.addresses)
    return parameters
