import pytest
import torch
from torch.nn.functional import conv2d
from torch.testing import assert_close

from adaconv.functional import involution2d
from tests import calls


def test_each_position_has_its_own_unflipped_kernel(backend):
    input = torch.tensor([1.0, 10, 100], device=backend.device).expand(1, 4, 1, 3)
    by_position = torch.tensor([[1.0, 2, 3], [4, 5, 6], [7, 8, 9]], device=backend.device)
    output = involution2d(input, by_position.T.view(1, 1, 1, 3, 1, 3), padding=(0, 1))
    assert output[0, :, 0].tolist() == [[32, 654, 870]] * 4


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), ((3, 2), (1, 2))])
def test_one_kernel_everywhere_is_a_depthwise_convolution(backend, stride, dilation):
    call = calls.involution(size=(7, 9), stride=stride, dilation=dilation).to(backend.device)
    input, kernel = call.tensors.values()
    shared = kernel[:1, ..., :1, :1]
    weight = shared[0, ..., 0, 0].repeat_interleave(4, 0).unsqueeze(1)
    expected = conv2d(input, weight, groups=8, **call.options)
    assert_close(call.having(kernel=shared.expand_as(kernel))(), expected)


def test_odd_sizes_round_up_at_stride_two(backend):
    call = calls.involution(size=(7, 5), stride=2).to(backend.device)
    assert call().shape == (2, 8, 4, 3)
    calls.assert_matches_reference(call)


def test_a_nan_pixel_spoils_only_its_windows(backend):
    call = calls.involution().to(backend.device)
    call.tensors["input"][1, 5, 2, 6] = torch.nan
    expected = torch.zeros(2, 8, 5, 7, dtype=torch.bool)
    expected[1, 5, 1:4, 5:] = True
    assert torch.equal(call().isnan().cpu(), expected)
