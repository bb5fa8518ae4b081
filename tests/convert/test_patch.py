import pytest
import torch
import torchvision
from torchvision.ops import deform_conv2d as imported_earlier

import adaconv


@pytest.fixture
def arguments():
    return torch.randn(2, 4, 5, 6), torch.randn(2, 18, 3, 4), torch.randn(6, 4, 3, 3)


def runs_on_adaconv(function, *arguments):
    with torch.profiler.profile() as profile:
        function(*arguments)
    return "adaconv::deform_conv2d" in {event.name for event in profile.events()}


def test_earlier_imports_and_layers_are_reached_until_the_block_ends(arguments):
    layer = torchvision.ops.DeformConv2d(4, 6, 3)
    with adaconv.patch_torchvision():
        with adaconv.patch_torchvision():
            assert runs_on_adaconv(layer, *arguments[:2])
        assert runs_on_adaconv(imported_earlier, *arguments)
    assert not runs_on_adaconv(imported_earlier, *arguments)


def test_undo_ends_repeated_patches(arguments):
    adaconv.patch_torchvision()
    adaconv.patch_torchvision().undo()
    assert not runs_on_adaconv(imported_earlier, *arguments)


@pytest.mark.parametrize("autocast", [False, True])
def test_values_dtype_and_layout_are_torchvisions(arguments, autocast):
    input, offset, weight = (tensor.requires_grad_() for tensor in arguments)
    mask, upstream = torch.rand(2, 9, 3, 4), torch.randn(2, 6, 3, 4)

    def run():
        maps = input.contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", enabled=autocast):
            output = imported_earlier(input=maps, offset=offset, weight=weight, mask=mask)
        assert output.is_contiguous()
        return output, *torch.autograd.grad(output, arguments, upstream)

    expected = run()
    with adaconv.patch_torchvision():
        torch.testing.assert_close(run(), expected)


def test_patched_code_compiles_as_one_graph(arguments):
    expected = imported_earlier(*arguments)
    with adaconv.patch_torchvision():
        compiled = torch.compile(lambda *a: imported_earlier(*a), fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(*arguments), expected)
        assert runs_on_adaconv(compiled, *arguments)
