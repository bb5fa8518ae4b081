"""Runs the operators with no GPU: each launch is compiled for a chosen card, and described.

Triton settles on interpreting when it is imported, so this runs in a process of its own.
"""

import json
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import adaconv
from adaconv.runtime import backend
from adaconv.runtime.gpu import launch
from tests.gpu.layers import LAYERS


class Card:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def pretend(capability):
    """Take CPU tensors for that card's. Return the list that collects the launched kernels."""
    launched = []
    triton.runtime.driver.set_active(Card(capability))
    backend._triton_interprets = lambda: True
    launch._generation = lambda device: capability // 10
    CompiledKernel.__getitem__ = lambda kernel, grid: lambda *_: launched.append(kernel)
    return launched


def describe(kernel):
    with TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        usage = subprocess.check_output(command, text=True)
    instructions = r"\b(?:ld\.global|atom\.global|red\.global|mma\.sync|wgmma\.mma_async)[\w.]*"
    return {
        "name": kernel.name,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(instructions, kernel.asm["ptx"]))),
    }


def report(capability, dtype):
    """Print each layer's kernels, and how many more it needs for other sizes."""
    launched, found = pretend(capability), {}
    for name, layer in LAYERS.items():
        if dtype not in layer.dtypes:
            continue
        torch.use_deterministic_algorithms(layer.deterministic)
        launched.clear()
        with adaconv.backend("triton"), torch.backends.cudnn.flags(allow_tf32=layer.tf32):
            layer.call(dtype, batch=2, size=(9, 11)).results()
            kernels = dict.fromkeys(launched)
            for batch, size in [(1, (16, 32)), (16, (7, 7)), (3, (61, 48))]:
                layer.call(dtype, batch=batch, size=size).results()
        recompiled = len(set(launched)) - len(kernels)
        found[name] = {"kernels": list(map(describe, kernels)), "recompiled": recompiled}
    print(json.dumps(found))
