"""Cross-compiles the macOS build, as CMake configures it, against the real macOS MLX wheels."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_losses import _core

from support import ROOT
from support.compiler import ZIG, in_parallel
from support.processes import run
from support.skips import linux_only
from support.wheels import mlx_back_end

pytestmark = [linux_only, pytest.mark.slow, pytest.mark.xdist_group("macos")]

# MLX publishes one wheel for each. The oldest is the one we build against.
MACOS_VERSIONS = [14, 15, 26]
# The only parts of Apple's SDK that MLX's headers need and Zig lacks.
SDK_STUBS = {
    "CoreFoundation/CoreFoundation.h": "#include <cstddef>\ntypedef double CFTimeInterval;\n",
    "IOSurface/IOSurfaceRef.h": "typedef struct __IOSurface* IOSurfaceRef;\n",
}


def mlx_for_macos(version):
    return mlx_back_end("mlx-metal", f"macosx_{version}_0_arm64")


def read_binary(path):
    import lief

    return lief.MachO.parse(str(path)).at(0)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """CMake's build folder for arm64 macOS."""
    import nanobind

    import cmake

    folder = tmp_path_factory.mktemp("macos")
    for name, text in SDK_STUBS.items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(text)
    compiler = folder / "c++"
    zig = shlex.join([*ZIG, "c++", "-target", "aarch64-macos.14.0", "-isystem", str(folder)])
    # It never links, for which Zig would first spend minutes building a C++ library.
    compiler.write_text(f'#!/bin/sh\nexec {zig} -c "$@"\n')
    compiler.chmod(0o755)
    settings = {
        "CMAKE_SYSTEM_NAME": "Darwin",
        "CMAKE_SYSTEM_VERSION": "23.0",
        "CMAKE_SYSTEM_PROCESSOR": "arm64",
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_INSTALL_NAME_TOOL": "true",
        "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        # So that the commands can run in any order.
        "CMAKE_DISABLE_PRECOMPILE_HEADERS": "ON",
        "MLX_LOSSES_WERROR": "ON",
        "MLX_ROOT": mlx_for_macos(MACOS_VERSIONS[0]),
        "Python_EXECUTABLE": sys.executable,
        "Python_INCLUDE_DIR": sysconfig.get_paths()["include"],
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    run(
        Path(cmake.CMAKE_BIN_DIR, "cmake"),
        "-G",
        "Unix Makefiles",
        "-S",
        ROOT,
        "-B",
        folder,
        *options,
    )
    return folder


def our_commands(build):
    entries = json.loads((build / "compile_commands.json").read_text())
    return [entry for entry in entries if "nanobind-static" not in entry["output"]]


def compile_object(entry):
    # Only diagnostics and symbols matter here. The NEON tests build the kernels optimized.
    quick = ["-O0", "-g0", "-fno-sanitize=all", "-Xclang", "-disable-llvm-passes"]
    run(*shlex.split(entry["command"]), *quick, cwd=entry["directory"])
    return Path(entry["directory"], entry["output"])


def missing_symbols(objects, version):
    """What the objects need of MLX and of Metal's C++ interface, and nothing provides."""
    symbols = [
        (s.name, s.category.name) for binary in map(read_binary, objects) for s in binary.symbols
    ]
    needed = {name for name, category in symbols if category == "UNDEFINED"}
    needed -= {name for name, category in symbols if category != "UNDEFINED"}
    needed = {name for name in needed if re.search(r"3mlx4core|mlx_losses|3MTL|2NS\d", name)}
    assert needed
    library = read_binary(mlx_for_macos(version) / "lib/libmlx.dylib")
    return needed - {symbol.name for symbol in library.exported_symbols}


@pytest.fixture(scope="module")
def objects(build):
    return in_parallel(compile_object, our_commands(build))


def test_every_source_but_cudas_is_built(build):
    built = {Path(entry["file"]) for entry in our_commands(build)}
    for unity in build.rglob("unity_*.cxx"):
        built |= set(map(Path, re.findall(r'#include "(.*)"', unity.read_text())))
    cudas = {ROOT / "csrc/backend/cuda/launcher.cpp", ROOT / "csrc/mlx_internals/cuda.cpp"}
    assert set((ROOT / "csrc").rglob("*.cpp")) - built == cudas


@pytest.mark.parametrize("version", MACOS_VERSIONS)
def test_mlx_exports_every_symbol_that_we_use(objects, version):
    assert missing_symbols(objects, version) == set()


def test_an_unexported_symbol_is_caught(build):
    source = build / "unexported.cpp"
    source.write_text("""
        #include "mlx/backend/metal/device.h"
        int cores() { return mlx::core::metal::gpu_core_count(); }
    """)
    entry = next(e for e in our_commands(build) if e["file"].endswith("metal/launcher.cpp"))
    command = entry["command"].split(" -o ")[0] + f" -o unexported.o -c {shlex.quote(str(source))}"
    broken = compile_object({**entry, "command": command, "output": "unexported.o"})
    assert missing_symbols([broken], MACOS_VERSIONS[0]) == {"__ZN3mlx4core5metal14gpu_core_countEv"}


def test_the_module_needs_no_framework(build, objects):
    """MLX's CMake target names some inside Xcode, which the command line tools alone lack."""
    assert "framework" not in (build / "CMakeFiles/_core.dir/link.txt").read_text()
    symbols = [symbol.name for binary in map(read_binary, objects) for symbol in binary.symbols]
    assert not [name for name in symbols if re.match(r"_(CF|NS|MTL|OBJC_CLASS|cblas_)", name)]


@pytest.mark.parametrize(
    "libcxx, reason",
    [
        (b"/usr/lib/libc++.1.dylib", None),
        (b"@rpath/libc++.1.dylib\0\0", "loads @rpath/libc++.1.dylib, but MLX loads /usr/lib/"),
        (b"/usr/lib/libfoo.1.dylib", "loads no shared libc++"),
    ],
    ids=["the system's", "another", "static"],
)
def test_a_build_against_another_libcxx_is_refused(build, tmp_path, libcxx, reason):
    import cmake

    rules = (build / "CMakeFiles/_core.dir/build.make").read_text()
    (step,) = re.findall(r"-DMODULE=\S*_core\S* (-DLIBMLX=\S+ -P \S+)", rules)
    module = (mlx_for_macos(MACOS_VERSIONS[0]) / "lib/libmlx.dylib").read_bytes()
    (tmp_path / "module").write_bytes(module.replace(b"/usr/lib/libc++.1.dylib", libcxx))
    command = [Path(cmake.CMAKE_BIN_DIR, "cmake"), f"-DMODULE={tmp_path / 'module'}", *step.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert bool(done.returncode) == bool(reason)
    assert (reason or "") in " ".join(done.stderr.split())


def test_the_module_finds_mlx_at_run_time(build):
    link = (build / "CMakeFiles/_core.dir/link.txt").read_text()
    assert "libmlx.dylib" in link
    assert "-lobjc" in link
    (search_path,) = re.findall(r"-rpath,(\S+)", link)

    mlx = mlx_for_macos(MACOS_VERSIONS[0])
    commands = read_binary(mlx / "lib/libmlx.dylib").commands
    (install_name,) = [c.name for c in commands if c.command.name == "ID_DYLIB"]
    # This editable install has the layout of a wheel's, which test_packaging.py checks.
    folder = Path(_core.__file__).parent.relative_to(Path(mx.__file__).parent.parent)
    path = install_name.replace("@rpath", search_path).replace(
        "@loader_path", str(mlx.parent / folder)
    )
    assert Path(os.path.normpath(path)) == mlx / "lib/libmlx.dylib"
