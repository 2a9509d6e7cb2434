"""MNIST (LeCun, Cortes and Burges): downloading it, and reading its IDX files."""

import argparse
import gzip
import hashlib
import math
import struct
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

CACHE = Path.home() / ".cache" / "mlx-losses" / "mnist"
MIRRORS = [
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
]
# Of the unpacked files.
SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}


def add_flag(parser: argparse.ArgumentParser) -> None:
    about = f"IDX files, gzipped or not (default: download to {CACHE})"
    parser.add_argument("--data", type=Path, metavar="DIR", help=about)


def folder(given: Path | None) -> Path:
    if not given:
        download(CACHE)
    return given or CACHE


def download(folder: Path) -> None:
    """Fetches each file that `folder` lacks, or holds with the wrong checksum."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, checksum in SHA256.items():
        path = folder / name
        if not path.exists() or hashlib.sha256(path.read_bytes()).hexdigest() != checksum:
            path.write_bytes(_fetch(name, checksum))


def _fetch(name: str, checksum: str) -> bytes:
    failures = ""
    for mirror in MIRRORS:
        url = f"{mirror}{name}.gz"
        print(f"Downloading {url}")
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                data = gzip.decompress(response.read())
        except (OSError, EOFError, HTTPException, zlib.error) as error:
            failures += f"\n  {url}: {error}"
            continue
        if hashlib.sha256(data).hexdigest() == checksum:
            return data
        failures += f"\n  {url}: wrong checksum"
    raise SystemExit(f"Cannot download MNIST. Pass a folder that holds it with --data.{failures}")


def load(folder: Path, part: str) -> tuple[Bytes, Bytes]:
    """Reads the images and labels of "train" or "t10k"."""
    images, labels = _read_idx(folder, f"{part}-images", 3), _read_idx(folder, f"{part}-labels", 1)
    if images.shape != (len(labels), 28, 28) or not len(labels) or labels.max() > 9:
        raise SystemExit(
            f"The {part} files in {folder} are not 28 x 28 images with a digit for each: "
            f"the images have shape {images.shape}, for {len(labels)} labels "
            f"up to {labels.max(initial=0)}."
        )
    return images, labels


def _read_idx(folder: Path, name: str, ndim: int) -> Bytes:
    # Some copies are named train-images.idx3-ubyte, and some lie in folders of their own.
    paths = sorted(path for path in folder.rglob(f"{name}?idx{ndim}-ubyte*") if path.is_file())
    if not paths:
        raise SystemExit(f"{folder} has no {name}-idx{ndim}-ubyte, gzipped or not.")
    try:
        data = paths[0].read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        magic, *shape = struct.unpack_from(f">{1 + ndim}I", data)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise SystemExit(f"Cannot read {paths[0]}: {error}.") from None
    values = np.frombuffer(data, np.uint8, offset=4 + 4 * ndim)
    if magic != 0x800 + ndim or len(values) != math.prod(shape):
        raise SystemExit(f"{paths[0]} is cut short, or is no IDX file of bytes with {ndim} axes.")
    return values.reshape(shape)
