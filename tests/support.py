"""Helpers that several test folders share."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import safe_open

VECTORS = Path(__file__).parent / "vectors"


def vector_names(family):
    """The cases in `vectors/<family>`."""
    names = sorted(path.stem for path in (VECTORS / family).glob("*.safetensors"))
    assert names, f"no vectors for {family}"
    return names


def load_vector(family, name, device="cpu"):
    """Return a case's tensors by key, and its `config`."""
    with safe_open(VECTORS / family / f"{name}.safetensors", "pt") as file:
        tensors = {key: file.get_tensor(key).to(device) for key in file.keys()}  # noqa: SIM118
        return tensors, json.loads(file.metadata()["config"])


@contextmanager
def torch_threads(count):
    """Run the block with this many of torch's threads."""
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def run_python(code, **environment):
    """Run `code` in a new process that can import `tests`, and return what it printed."""
    command = [sys.executable, "-c", code]
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | environment, "timeout": 1200}
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout
