"""Builds the stand-in libraries, and installs CuPy beside them.

Each folder is named by a hash of what went into it, so several checkouts can share .cache.
"""

import fcntl
import hashlib
import mmap
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache" / "gpu-sim"
_NATIVE = HERE / "native"


class _Library(NamedTuple):
    file: str
    names: str  # a pattern for its entry points
    not_supported: int  # the status of those that have no source
    sources: str


_RUNTIME = _Library(
    "libcudart.so.13",
    r"(__)?cuda[A-Z]\w+",
    801,
    "ledger calls devices memory streams events capture graphs copies kernels",
)
_LIBRARIES = (
    _RUNTIME,  # first: it holds the state, so the others link to it
    _Library("libcuda.so.1", r"cu[A-Z]\w+", 801, "driver"),
    _Library("libcublas.so.13", r"cublas(?!Lt)[A-Z]\w+", 15, "cublas"),
    _Library("libcublasLt.so.13", r"cublasLt[A-Z]\w+", 15, "cublas_lt"),
    _Library("libcudnn.so.9", r"cudnn[A-Z]\w+", 3000, "cudnn"),
    _Library("libcurand.so.10", r"curand[A-Z]\w+", 999, ""),
)


def packages() -> Path:
    """A folder for PYTHONPATH."""
    return _installed(HERE / "packages.txt")


def libraries() -> Path:
    """A folder for LD_LIBRARY_PATH."""
    sources = [*sorted(_NATIVE.iterdir()), Path(__file__), HERE / "headers.txt"]
    key = b"".join(map(Path.read_bytes, sources)) + distribution("onnxruntime-gpu").version.encode()
    return _made("libraries", key, _compile)


def _made(kind: str, key: bytes, make: Callable[[Path], object]) -> Path:
    folder = CACHE / f"{kind}-{hashlib.sha256(key).hexdigest()[:16]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    if folder.exists():
        return folder
    with (CACHE / f"{kind}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"gpu_sim: preparing the {kind}", file=sys.stderr)
            draft = CACHE / f"{kind}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            make(draft)
            draft.rename(folder)
    return folder


def _installed(requirements: Path) -> Path:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--requirement", str(requirements)]
    key = requirements.read_bytes() + str(sys.version_info[:2]).encode()
    return _made(
        requirements.stem, key, lambda folder: subprocess.run([*pip, "--target", folder], check=True)
    )


def _compile(folder: Path) -> None:
    if not shutil.which("g++"):
        sys.exit("gpu_sim: the stand-in is built with g++, which is not installed")
    headers = _installed(HERE / "headers.txt") / "nvidia" / "cu13" / "include"
    errors = re.findall(r"^\s+(cudaSuccess|cudaError\w+)\s+=", (headers / "driver_types.h").read_text(), re.M)
    (folder / "error_names.inc").write_text("".join(f"ERROR_NAME({name})\n" for name in errors))
    names = _entry_points(headers)
    for library in _LIBRARIES:
        (folder / "stubs.c").write_text(_stubs(library, names))
        # onnxruntime asks for each symbol at a version that is named after its library.
        (folder / "versions").write_text(f"{library.file} {{ global: *; }};")
        # One unit for each library, so that the headers are parsed once.
        includes = (f'#include "{source}.cc"\n' for source in library.sources.split())
        (folder / "unit.cc").write_text("".join(includes))
        subprocess.run(["g++", "-x", "c", "-fPIC", "-c", "stubs.c"], cwd=folder, check=True)
        command = [
            "g++",
            "-std=c++17",
            "-Wall",
            "-shared",
            "-fPIC",
            "-I.",
            f"-I{_NATIVE}",
            f"-isystem{headers}",
        ]
        command += ["unit.cc", "stubs.o", "-o", library.file, *([_RUNTIME.file] * (library != _RUNTIME))]
        command += [f"-Wl,-soname,{library.file},--version-script=versions,-z,nodelete,-z,defs"]
        subprocess.run(command, cwd=folder, check=True)


def _entry_points(headers: Path) -> set[str]:
    """All that CUDA's headers declare, and all that onnxruntime's provider imports or looks up."""
    declared = (headers / "cuda_runtime_api.h").read_text() + (headers / "cuda.h").read_text()
    names = set(re.findall(r"CUDA(?:RT)?API\s+(cu\w+)\s*\(", declared))
    provider = distribution("onnxruntime-gpu").locate_file(
        "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    )
    with open(str(provider), "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        found = re.findall(rb"\0((?:__)?cu\w{4,})(?=\0)", contents)
    return names | {name.decode() for name in found}


def _stubs(library: _Library, names: set[str]) -> str:
    """Weak definitions that fail and leave a fault. Those in native/ take their place."""
    lines = ["void gpu_sim_unimplemented(const char*);"]
    for name in sorted(filter(re.compile(library.names).fullmatch, names)):
        body = f'gpu_sim_unimplemented("{name}"); return {library.not_supported};'
        lines.append(f"__attribute__((weak)) int {name}() {{ {body} }}")
    return "\n".join(lines) + "\n"
