"""Runs built kernel cases on a device and checks them. It needs only the base install, so it also runs as a program
on an emulator or on another machine: `python kernel_runner.py BUNDLE...`, with files from `kernel_cases.py`.
"""

import gzip
import pickle
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from kilnlm.devices.base import Call
from kilnlm.devices.cpu import CpuDevice, choose_library
from kilnlm.errors import KilnError


def runs_here(bundle):
    try:
        return "library" not in bundle or bool(choose_library({"libraries": [bundle["library"]]}))
    except KilnError:
        return False


def lacking(case):
    """The features that a WGSL case needs and the adapter does not have."""
    if not case.get("needs"):
        return ""
    from kilnlm.devices.webgpu import features_of, find_adapter

    return ", ".join(set(case["needs"]) - features_of(find_adapter("webgpu")))


def open_device(bundle, case, folder):
    def tensors(name):
        return case["contents"][name].reshape(-1).view(np.uint8).copy()

    if bundle.get("target") == "cuda":
        from kilnlm.devices.cuda import CudaDevice

        return CudaDevice(case["plan"], tensors)
    if "library" not in bundle:
        from kilnlm.devices.webgpu import WebGpuDevice

        return WebGpuDevice(case["plan"], tensors, bundle.get("target", "webgpu"))
    library = Path(folder, bundle["library"]["file"].split("/")[-1])
    if not library.exists():
        library.write_bytes(bundle["code"])
    return CpuDevice(case["plan"], tensors, library, threads=3)


def check(bundle, case, folder):
    """Whole buffers are compared, so a write outside the result fails too."""
    device = open_device(bundle, case, folder)
    try:
        device.submit(case["state"], [Call("layers", 0, case["rows"])])
        for name, (expected, _) in case["expected"].items():
            compare(case, name, device.read(name, expected.nbytes)())
    finally:
        device.close()


def compare(case, name, data):
    expected, tolerance = case["expected"][name]
    actual = np.frombuffer(data, expected.dtype, expected.size).reshape(expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False, err_msg=name)


@contextmanager
def warmed(bundle, folder):
    """CUDA is slow to start and to compile, so one device keeps it started and compiles everything in parallel."""
    if bundle.get("target") != "cuda":
        yield
        return
    cases = list(bundle["cases"].values())
    with closing(open_device(bundle, cases[0], folder)) as device:
        device.load({name: kernel for case in cases for name, kernel in case["plan"]["kernels"].items()})
        yield


def main(paths):
    passed = failed = 0
    for path in paths:
        bundle = pickle.loads(gzip.decompress(Path(path).read_bytes()))
        if not runs_here(bundle):
            print(f"{path}: not for this processor")
            continue
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, warmed(bundle, folder):
            for name, case in bundle["cases"].items():
                if missing := lacking(case):
                    print(f"{path}: {name}: this adapter has no {missing}")
                    continue
                try:
                    check(bundle, case, folder)
                    passed += 1
                except AssertionError as error:
                    failed += 1
                    print(f"{path}: {name}: {str(error)[:400]}")
    print(f"kernel cases: {passed} right, {failed} wrong")
    return int(failed > 0 or not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
