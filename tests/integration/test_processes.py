"""What only a new process shows: imports, the disk cache, and distributed training."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import adaconv
from tests import calls
from tests.integration.subjects import LAYERS, step
from tests.support import run_python


def in_new_process(function, *arguments, **environment):
    imports = f"from tests.integration.test_processes import {function.__name__}"
    return run_python(f"{imports}; {function.__name__}(*{arguments!r})", **environment)


def test_importing_loads_no_compiler_and_no_extra():
    code = (
        "import sys, torch; old = set(sys.modules); import adaconv; print(*set(sys.modules) - old)"
    )
    heavy = ("numba", "llvmlite", "triton", "torchvision", "timm", "safetensors", "onnx", "typer")
    loaded = run_python(code).split()
    assert "adaconv.nn" in loaded
    assert not [name for name in loaded if name.startswith((*heavy, "torch._dynamo"))]


def _run_every_kernel(**sizes):
    for build in calls.BUILDERS:
        build(**sizes).results()


def _run_at_many_sizes_from_the_cache():
    from numba.core.event import install_recorder

    from adaconv.runtime.cpu import kernel

    with install_recorder("numba:compile") as recorder:
        _run_every_kernel()
    assert not recorder.buffer, "a kernel was compiled again"
    kernel.Kernel = None  # Asking for one more kernel now fails.
    for batch, size in [(1, (1, 1)), (3, (16, 16)), (17, (2, 45)), (1, (300, 211))]:
        _run_every_kernel(batch=batch, size=size)


def test_a_later_process_loads_the_kernels_and_no_size_needs_another():
    _run_every_kernel()
    in_new_process(_run_at_many_sizes_from_the_cache)


def _check_kernels_without_bounds_checks():
    from adaconv.runtime.cpu.pointers import CHECK_BOUNDS

    assert not CHECK_BOUNDS
    torch.manual_seed(0)
    for build in calls.BUILDERS:
        calls.assert_matches_reference(build(size=(19, 37)))


def test_the_kernels_that_users_run():
    in_new_process(_check_kernels_without_bounds_checks, ADACONV_CHECK_BOUNDS="0")


def _run_from(folder):
    assert Path(adaconv.__file__).is_relative_to(folder)
    assert calls.involution(kernel=(1, 1), padding=0, width=1)().isfinite().all()


def test_no_folder_can_hold_the_cache(tmp_path):
    # Files in the folders' places stop even a user whom permissions do not.
    package, ignore = Path(adaconv.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, tmp_path / "adaconv", ignore=ignore)
    for initialiser in tmp_path.glob("adaconv/**/__init__.py"):
        initialiser.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    in_new_process(_run_from, str(tmp_path), PYTHONPATH=str(tmp_path), **folders)
    assert not list(tmp_path.rglob("*.nbi"))


def _train_as_rank(rank, store):
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    torch.manual_seed(0)
    for subject in LAYERS:
        model, batches = subject.model(), [subject.tensors() for _ in range(2)]
        if names := [name for name, _ in model.named_parameters()]:
            alone = [step(model, batch) for batch in batches]
            distributed = DistributedDataParallel(model)
            # A second step fails if the first left a parameter without its gradient.
            for _ in range(2):
                together = step(model, batches[rank], distributed)
            for name in names:
                assert_close(together[name], (alone[0][name] + alone[1][name]) / 2)
    torch.distributed.destroy_process_group()


def test_distributed_data_parallel_averages_every_gradient(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

    def train(rank):
        store = (tmp_path / "store").as_uri()
        in_new_process(_train_as_rank, rank, store, GLOO_SOCKET_IFNAME=loopback)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, range(2)))
