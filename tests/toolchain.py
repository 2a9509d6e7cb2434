"""Compiles the C++ that tests need, keeping each result until its sources change."""

import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import mlx.core as mx
from filelock import FileLock

ROOT = Path(__file__).resolve().parent.parent
MLX_INCLUDE = Path(mx.__file__).parent / "include"
CACHE = ROOT / "build" / "tests"
CXX = os.environ.get("CXX", "c++")


def run(*command, **options):
    """Returns what the command printed, or fails the test with it."""
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def in_parallel(function, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


@cache
def _headers():
    folders = ("csrc", "metal", "tests/emulator")
    files = sorted(path for folder in folders for path in (ROOT / folder).rglob("*"))
    return [path.read_text() for path in files if path.suffix in (".h", "") and path.is_file()]


def _cached(key, make):
    CACHE.mkdir(parents=True, exist_ok=True)
    path = CACHE / hashlib.sha256(repr(key).encode()).hexdigest()[:20]
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            make(path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
    return path


def build(sources, flags, compiler=CXX):
    """Links paths and source texts into one program, or with `-shared` a library."""
    command = [compiler, "-std=c++20", "-fPIC", f"-I{ROOT}", "-isystem", MLX_INCLUDE, *flags]

    def compile_one(source):
        text = source.read_text() if isinstance(source, Path) else source
        return _cached(
            (command, text, _headers()),
            lambda path: run(*command, "-c", "-xc++", "-", "-o", path, input=text),
        )

    objects = in_parallel(compile_one, sources)
    return _cached(objects, lambda path: run(*command, *objects, "-o", path))
