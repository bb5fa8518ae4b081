"""A run survives a kill, guards its folder, and spreads over processes."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from adaconv.models import load_model
from adaconv.training.run import Run, replacing
from tests import datasets


def test_a_killed_run_resumes_to_the_same_weights(adaconv, tmp_path):
    data, broken, whole = datasets.mask_folders(tmp_path / "data"), tmp_path / "a", tmp_path / "b"
    command = "train", "box_enet", str(data), "--device", "cpu", "--out"
    options = "--epochs", "6", "--seed", "3"
    with subprocess.Popen([sys.executable, "-m", "adaconv", *command, broken, *options]) as process:
        while process.poll() is None and not (broken / "last.ckpt").exists():
            time.sleep(0.01)
        process.kill()
    assert load_model(broken / "best.safetensors")[1]["epoch"] < 6

    text = adaconv(*command, broken, "--resume")
    assert "epoch 1/6" not in text
    assert "epoch 6/6" in text
    adaconv(*command, whole, *options)
    assert (broken / "metrics.csv").read_text() == (whole / "metrics.csv").read_text()
    weights = (load_file(run / "best.safetensors") for run in (broken, whole))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_run_is_only_ever_continued(adaconv, tmp_path):
    data, run = datasets.mask_folders(tmp_path / "data"), tmp_path / "run"
    command = "train", "enet", data, "--out", run
    adaconv(*command, "--epochs", 1, "--resume", "--precision", "bf16-mixed", "--workers", 1)
    before = {path: path.read_bytes() for path in run.glob("[!.]*")}
    assert "--resume" in adaconv.fails(*command)
    assert "has size 33, not 16" in adaconv.fails(*command, "--resume", "--size", 16)
    assert "has model enet" in adaconv.fails("train", "erfnet", *command[2:], "--resume")
    with Run(run).claim(Run(run).saved_settings(), resume=True):
        assert "another training" in adaconv.fails(*command, "--resume")
    adaconv(*command, "--resume")
    assert before == {path: path.read_bytes() for path in run.glob("[!.]*")}

    assert "epoch 2/2" in adaconv(*command, "--resume", "--epochs", 2)
    datasets.write("a\nb\nc\n", data / "classes.txt")
    assert "other images or classes" in adaconv.fails(*command, "--resume")
    (run / "last.ckpt").unlink()
    assert "last.ckpt is gone" in adaconv.fails(*command, "--resume")


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def write_half():
        with replacing(tmp_path / "a") as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("model", "layout", "options", "score"),
    [
        ("box_enet", datasets.mask_folders, ["--epochs", "2"], "miou"),
        ("deform_faster_rcnn_resnet18", datasets.voc, ["--epochs", "2", "--size", "64"], "map"),
    ],
)
def test_two_processes_score_as_one_does(adaconv, tmp_path, model, layout, options, score):
    """Three validation images do not divide evenly between two processes."""
    data, run = layout(tmp_path / "data"), tmp_path / "run"
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = ["-m", "adaconv", "train", model, data, "--out", run, "--device", "cpu", *options]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    text = subprocess.check_output(
        [sys.executable, "-m", "torch.distributed.run", *launch, *command],
        env=os.environ | loopback,
        text=True,
    )
    assert text.count("scored best") == 1
    saved = load_model(run / "best.safetensors")[1]
    alone = json.loads(adaconv("eval", run / "best.safetensors", data, "--json", "--device", "cpu"))
    assert 0 < alone[score] == pytest.approx(saved[score], abs=1e-6)
    batches = 1 if score == "miou" else 2
    assert torch.load(run / "last.ckpt")["global_step"] == 2 * batches
