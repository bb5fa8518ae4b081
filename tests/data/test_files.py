"""Files as people save them decode to the same values as clean ones."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import ExifTags, Image

from adaconv.data.files import DataError, find_files, read_depth, read_image, read_lines, read_mask
from tests.datasets import save, write

SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=9)


@given(grey=arrays(np.uint8, SHAPES), mode=st.sampled_from(["L", "LA", "P", "RGB", "RGBA", "16"]))
def test_every_mode_gives_the_same_image(tmp_path, grey, mode):
    image = grey.astype(np.uint16) * 257 if mode == "16" else Image.fromarray(grey).convert(mode)
    expected = torch.tensor(grey).expand(3, -1, -1)
    assert torch.equal(read_image(save(image, tmp_path / "a.png")), expected)


def test_clear_pixels_are_white_whatever_they_hide(tmp_path):
    image = read_image(
        save(np.array([[[9, 8, 7, 0], [9, 8, 7, 255]]], np.uint8), tmp_path / "a.png")
    )
    assert image[:, 0].T.tolist() == [[255, 255, 255], [9, 8, 7]]


@pytest.mark.parametrize(
    ("read", "dtype"), [(read_image, np.uint8), (read_mask, np.uint8), (read_depth, np.uint16)]
)
def test_exif_rotation_is_undone(tmp_path, read, dtype):
    upright = np.arange(1, 7, dtype=dtype).reshape(2, 3)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned = save(np.rot90(upright), tmp_path / "turned.png", exif=exif)
    assert torch.equal(read(turned), read(save(upright, tmp_path / "upright.png")))


@given(mask=arrays(np.uint8, SHAPES), mode=st.sampled_from(["L", "P", "RGB", "RGBA", "I;16"]))
def test_every_mode_gives_the_same_mask(tmp_path, mask, mode):
    image = Image.fromarray(mask).convert(mode)
    if mode == "P":
        image.putpalette(np.random.default_rng(0).bytes(768))
    assert read_mask(save(image, tmp_path / "a.png")).tolist() == mask.tolist()


def test_depth_holes_take_the_nearest_measurement(tmp_path):
    depth = np.array([[0, 700, 0, 65535, 40000, 0]], np.uint16)
    filled = read_depth(save(depth, tmp_path / "a.png"))
    assert filled.tolist() == [[[700, 700, 700, 40000, 40000, 40000]]]


@pytest.mark.parametrize(
    ("read", "pixels", "message"),
    [
        (read_mask, np.array([[[1, 2, 3]]], np.uint8), "holds colours"),
        (read_depth, np.ones((2, 2), np.uint8), "16-bit"),
        (read_depth, np.zeros((2, 2), np.uint16), "no pixel has a depth"),
    ],
)
def test_an_ambiguous_file_is_refused_by_name(tmp_path, read, pixels, message):
    with pytest.raises(DataError, match=f"odd.png: .*{message}"):
        read(save(pixels, tmp_path / "odd.png"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lists_saved_on_windows(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("road \r\ncafé sign\r\n\r\n".encode(encoding))
    assert read_lines(tmp_path / "a.txt") == ["road", "café sign"]


def test_stray_files_are_passed_over(tmp_path):
    for name in ("b.JPG", "a/c.png", "._b.JPG", ".cache/d.png", "__MACOSX/e.png", "Thumbs.db"):
        write("", tmp_path / name)
    assert list(find_files(tmp_path)) == [tmp_path / "a/c.png", tmp_path / "b.JPG"]
