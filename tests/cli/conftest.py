from functools import cache

import pytest

from adaconv.cli import main
from tests import datasets

# The model, layout and options of a tiny run of each task.
RUNS = {
    "classification": ("rednet26", datasets.class_folders, "--epochs", 2),
    "segmentation": ("box_enet", datasets.mask_folders, "--epochs", 2),
    "rgbd": ("shapeconv_deeplabv3plus_resnet18", datasets.mask_folders, "--epochs", 1),
    "detection": ("deform_rfcn_resnet18", datasets.voc, "--epochs", 3, "--size", 64),
}


def run_command(*arguments):
    """Run in this process, and return the exit status or the error's message."""
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    return exit.value.code


@pytest.fixture
def adaconv(capsys):
    """Run a command that should succeed, and return what it printed."""

    def run(*arguments):
        capsys.readouterr()
        assert run_command(*arguments) == 0
        return capsys.readouterr().out

    run.fails = lambda *arguments: str(run_command(*arguments))
    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The checkpoint and data of a task's run, which is trained when first asked for."""

    @cache
    def train(task):
        model, layout, *options = RUNS[task]
        folder = tmp_path_factory.mktemp(task)
        data = layout(folder / "data")
        assert run_command("train", model, data, "--out", folder / "run", *options) == 0
        return folder / "run" / "best.safetensors", data

    return train
