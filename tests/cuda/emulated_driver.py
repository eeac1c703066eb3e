"""Stands in for NVIDIA's driver and compiler, so that the real `cuda` device runs its kernels on the CPU.

Work on the stream is put off until the host waits for it, and calls are refused where the driver refuses them.
"""

import ctypes
import hashlib
import json
import platform
import subprocess
import threading
from functools import partial
from itertools import count, pairwise
from pathlib import Path

import numpy as np
from cuda.bindings import driver

from kilnlm.devices.cuda import cubins

HERE = Path(__file__).parent
Status = driver.CUresult
OK = Status.CUDA_SUCCESS
NEED_NO_CONTEXT = ("cuInit", "cuDriverGet", "cuDevice", "cuCtxPush")
COMPILER = ["g++", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-nodefaultlibs"]


class Emulator:
    """The host's build of the emulator, and of kernels for it."""

    def __init__(self, folder):
        self.folder, self._core = folder, folder / "emulator.so"
        halves = ["-mf16c"] if platform.machine() == "x86_64" else []
        command = [*COMPILER, "-O2", *halves, HERE / "emulator.cc", "-o", self._core, "-lm", "-lc", "-lgcc"]
        subprocess.run(command, check=True)
        self.launch = ctypes.CDLL(str(self._core)).launch
        self.launch.restype = ctypes.c_char_p
        self._libraries = {}

    def precompile(self, sources):
        """One run of the compiler for all of them, since starting it is most of the cost."""
        if not (sources := [source for source in sources if source not in self._libraries]):
            return
        text = "\n".join(map(_kernel, sources))
        path = self.folder / f"{hashlib.sha256(text.encode()).hexdigest()}.so"
        command = [*COMPILER, "-pipe", "-include", HERE / "emulator.h", "-o", path, "-xc++", "-", "-xnone", self._core]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        if done.returncode:
            raise cubins.CompileError(done.stderr)
        self._libraries |= dict.fromkeys(sources, path)

    def compile_cubin(self, source, architecture):
        self.precompile([source])
        bindings = _kernel(source).partition("{")[0].count("*")
        return json.dumps([str(self._libraries[source]), bindings]).encode(), ""


def _kernel(source):
    """Without the definitions of instructions, which are PTX."""
    return source[source.index('extern "C" __global__') :]


class EmulatedDriver:
    def __init__(self, emulator, monkeypatch, *, architecture=90, version=13000, memory=2**32):
        self.architecture, self.version, self.memory = architecture, version, memory
        self.live, self.retained, self.graph_launches = {}, 0, 0
        self._emulator, self._numbers, self._thread = emulator, count(1), threading.local()
        self._queue, self._functions = [], {}
        monkeypatch.setattr(cubins, "compile_cubin", emulator.compile_cubin)
        for name in dir(self):
            if name.startswith("cu"):
                monkeypatch.setattr(driver, name, partial(self._call, name))

    def _call(self, name, *arguments):
        if not name.startswith(NEED_NO_CONTEXT) and not getattr(self._thread, "depth", 0):
            return Status.CUDA_ERROR_INVALID_CONTEXT, None
        result = getattr(self, name)(*arguments)
        return result if isinstance(result, tuple) else (OK,) if result is None else (OK, result)

    def _create(self, content=None):
        self.live[handle := next(self._numbers)] = content
        return handle

    def _destroy(self, handle):
        del self.live[int(handle)]

    def _allocate(self, size):
        # All ones is not a number, in f16 and in f32.
        memory = np.full(size + 256, 255, np.uint8)
        address = -(-memory.ctypes.data // 256) * 256
        self.live[address] = memory
        return address

    def _drain(self, *_):
        while self._queue:
            self._queue.pop(0)()

    def _run(self, function, addresses, *shape):
        fault = self._emulator.launch(function, (ctypes.c_void_p * 10)(*addresses), *shape)
        assert fault is None, f"{function.__name__}: {fault.decode()}"

    cuEventSynchronize = cuStreamSynchronize = cuCtxSynchronize = _drain
    cuStreamDestroy = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = cuModuleUnload = _destroy
    cuMemFree = cuMemFreeHost = _destroy
    cuMemAllocHost = _allocate
    cuEventCreate = _create

    def cuInit(self, flags):
        return None if self.architecture else (Status.CUDA_ERROR_NO_DEVICE,)

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGet(self, ordinal):
        return driver.CUdevice(ordinal)

    def cuDeviceGetName(self, length, device):
        return b"Emulated GPU\0".ljust(length)

    def cuDeviceGetAttribute(self, attribute, device):
        return {"MAJOR": self.architecture // 10, "MINOR": self.architecture % 10}[attribute.name.split("_")[-1]]

    def cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return driver.CUcontext(1)

    def cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    def cuCtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def cuCtxPopCurrent(self):
        self._thread.depth -= 1
        return driver.CUcontext(1)

    def cuStreamCreate(self, flags):
        return driver.CUstream(self._create())

    def cuEventRecord(self, event, stream):
        assert event in self.live

    def cuEventElapsedTime(self, before, after):
        return self.milliseconds

    def cuMemGetInfo(self):
        return OK, self.memory, self.memory

    def cuMemAlloc(self, size):
        taken = sum(each.nbytes for each in self.live.values() if isinstance(each, np.ndarray))
        return self._allocate(size) if taken + size <= self.memory else (Status.CUDA_ERROR_OUT_OF_MEMORY, None)

    def cuMemsetD8Async(self, address, value, size, stream):
        self._queue.append(partial(ctypes.memset, address, value, size))

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._queue.append(partial(ctypes.memmove, target, source, size))

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync

    def cuModuleLoadData(self, image):
        path, bindings = json.loads(image)
        return self._create((ctypes.CDLL(path), bindings))

    def cuModuleGetFunction(self, module, name):
        library, bindings = self.live[module]
        self._functions[handle := next(self._numbers)] = getattr(library, name.decode()), bindings
        return driver.CUfunction(handle)

    def cuGraphCreate(self, flags):
        return self._create({"nodes": [], "edges": []})

    def cuGraphAddKernelNode(self, graph, dependencies, count, node):
        if node.blockDimX > 1024 or node.gridDimY > 65535 or not node.gridDimX * node.gridDimY * node.gridDimZ:
            return Status.CUDA_ERROR_INVALID_VALUE, None
        function, bindings = self._functions[int(node.func)]
        pointers = ctypes.cast(node.kernelParams, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))
        addresses, nodes = [pointers[index][0] for index in range(bindings)], self.live[graph]["nodes"]
        nodes.append(partial(self._run, function, addresses, node.gridDimX, node.gridDimY, node.blockDimX))
        return len(nodes) - 1

    def cuGraphAddDependencies(self, graph, earlier, later, edges, count):
        if self.architecture < 90 and any(edge.type for edge in edges):
            return (Status.CUDA_ERROR_NOT_SUPPORTED,)
        return self.live[graph]["edges"].extend(zip(earlier[:count], later[:count], strict=True))

    def cuGraphInstantiate(self, graph, flags):
        nodes, edges = self.live[graph].values()
        assert edges == list(pairwise(range(len(nodes)))), "the launches are not one chain"
        return self._create(nodes)

    def cuGraphUpload(self, graph, stream):
        assert graph in self.live

    def cuGraphLaunch(self, graph, stream):
        self.graph_launches += 1
        # Every graph takes longer than a timing sample, so that the tuner repeats nothing.
        self.milliseconds = 10.0
        self._queue += self.live[graph]
