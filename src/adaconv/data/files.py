"""Finding and decoding files. Every error names the file."""

import json
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from scipy.ndimage import distance_transform_edt
from torch import Tensor
from torchvision.datasets.folder import IMG_EXTENSIONS

IMAGE_SUFFIXES = (*IMG_EXTENSIONS, ".avif", ".gif", ".jfif")
_DECODER_ERRORS = (
    *(AttributeError, TypeError, ValueError),  # A value of the wrong kind.
    *(OSError, SyntaxError, Image.DecompressionBombError),
)


class DataError(ValueError):
    """A file or folder is not what its layout promises."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame `path` for whatever a decoder raises inside the block."""
    try:
        yield
    except FileNotFoundError as error:
        raise DataError(f"{path} is missing") from error
    except KeyError as error:
        raise DataError(f"{path}: found no {error}") from error
    except _DECODER_ERRORS as error:
        raise DataError(f"{path}: {error}") from error


def tidy(name: str) -> str:
    """One spelling for a name: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name.strip())


def find_named(folder: Path, name: str) -> Path | None:
    """The entry with this lower-case name, in whatever case it was saved."""
    return next((path for path in visible(folder) if path.name.lower() == name), None)


def visible(folder: Path) -> list[Path]:
    """A folder's entries in order, without what operating systems and notebooks leave behind."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in entries if not path.name.startswith((".", "__MACOSX", "@eaDir"))]


def find_files(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> Iterator[Path]:
    """The visible files at any depth below `folder` that have one of `suffixes`, in either case."""
    for path in visible(folder):
        if path.is_dir():
            yield from find_files(path, suffixes)
        elif path.suffix.lower() in suffixes:
            yield path


class Partners:
    """The files below a folder, looked up by their relative path without its suffix."""

    def __init__(self, folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> None:
        self.folder = folder
        self.paths: dict[str, Path] = {}
        for path in find_files(folder, suffixes):
            stem = tidy(path.relative_to(folder).with_suffix("").as_posix())
            if self.paths.setdefault(stem, path) != path:
                raise DataError(f"{path} and {self.paths[stem]} differ only in their suffix")

    def find(self, stem: str, wanted_by: Path) -> Path:
        if stem not in self.paths:
            raise DataError(f"{wanted_by} needs a file named {stem}.* in {self.folder}")
        return self.paths[stem]


def read_lines(path: Path) -> list[str]:
    """The non-blank lines of a UTF-8, UTF-16 or UTF-32 file."""
    with reading(path):
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    return [tidy(line) for line in text.splitlines() if line.strip()]


def read_image(path: Path) -> Tensor:
    """`(3, H, W)` RGB bytes, upright."""
    with reading(path):
        image = _upright(path)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode == "F":
            raise ValueError("floating-point pixels have no set range; save 8 or 16 bits")
        if image.has_transparency_data:  # The colour stored under a clear pixel is arbitrary.
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def read_mask(path: Path) -> Tensor:
    """`(H, W)` stored values: for a palette image, the indices."""
    with reading(path):
        image = _upright(path)
        values = np.atleast_3d(np.asarray(image))[..., : 3 if "RGB" in image.mode else 1]
        if (values != values[..., :1]).any():
            raise ValueError("a mask must hold class indices, and this one holds colours")
        return torch.from_numpy(values[..., 0].astype(np.int32))


def read_depth(path: Path) -> Tensor:
    """`(1, H, W)` depth as stored. A hole (0 or 65535) takes the nearest measured value."""
    with reading(path):
        image = _upright(path)
        if not image.mode.startswith("I"):
            raise ValueError(f"depth must be a 16-bit grey image; got mode {image.mode}")
        depth = np.asarray(image).astype(np.float32)
        holes = (depth == 0) | (depth == 65535)
        if holes.all():
            raise ValueError("no pixel has a depth")
    if holes.any():
        nearest = distance_transform_edt(holes, return_distances=False, return_indices=True)
        depth = depth[tuple(nearest)]
    return torch.from_numpy(depth)[None]


def _upright(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image)
