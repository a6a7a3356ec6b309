"""Converts Paddle inference models with paddle2onnx, which needs an environment of its own.

It pins an onnx that is older than ours, and brings a gigabyte of paddlepaddle.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from narrowcast.errors import InvalidInput, Refused

PROGRAMS = (".json", ".pdmodel")
WEIGHTS = ".pdiparams"
SUFFIXES = (*PROGRAMS, WEIGHTS)
REQUIREMENTS = ("paddle2onnx==2.1.0", "paddlepaddle==3.3.1", "packaging", "setuptools")

_VARIABLE = "NARROWCAST_PADDLE_PYTHON"
_SCRIPT = Path(__file__).with_name("paddle_export.py")
_NOT_INSTALLED = 3  # the script's exit status
# The lines of Paddle's long output that say what went wrong.
_CAUSE = re.compile(r"\[ERROR\]|^(?!Fatal)\w+Error:|what\(\)|not support|unsupported")


def program_of(path: Path) -> Path | None:
    """The program of a Paddle model given by one of its files or their prefix, if it is one."""
    if path.suffix == WEIGHTS or not os.path.exists(path):
        prefix = str(path).removesuffix(WEIGHTS)
        return next(filter(_is_program, (Path(prefix + suffix) for suffix in PROGRAMS)), None)
    return path if _is_program(path) else None


def to_onnx(program: Path, folder: Path) -> Path:
    """Writes folder/model.onnx, with the inputs and outputs named and ordered as they were saved."""
    weights = program.with_suffix(WEIGHTS)
    if not _is_program(program):
        raise InvalidInput(f"{program} is neither an ONNX model nor a Paddle inference model")
    if not weights.is_file():  # paddle2onnx would only warn, and export the model without them
        raise InvalidInput(f"the Paddle model {program} needs its weights beside it, in {weights.name}")
    python = shutil.which(os.environ.get(_VARIABLE) or _usual_environment() / "bin" / "python")
    if python is None:
        raise _not_installed()
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / "model.onnx"
    # -I keeps this folder off the script's path, where this module would pass for Paddle.
    command = [python, "-I", *map(str, (_SCRIPT, program, weights, target))]
    run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if run.returncode == _NOT_INSTALLED:
        raise _not_installed()
    if run.returncode:
        raise InvalidInput(f"paddle2onnx cannot convert {program}: {_cause(run)}")
    return target


def _is_program(path: Path) -> bool:
    if path.suffix not in PROGRAMS or not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return path.suffix == ".pdmodel" or re.search(rb'"magic"\s*:\s*"pir"', file.read(1024)) is not None


def _usual_environment() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "narrowcast", "paddle")


def _not_installed() -> Refused:
    python = sys.executable if sys.version_info < (3, 13) else "python3.12"  # the last with its wheels
    folder = _usual_environment()
    create = shlex.join([python, "-m", "venv", str(folder)])
    install = shlex.join([str(folder / "bin" / "pip"), "install", *REQUIREMENTS])
    advice = f"or set {_VARIABLE} to a Python that has it"
    if chosen := os.environ.get(_VARIABLE):
        advice = f"and unset {_VARIABLE}, since {chosen} cannot import it"
    return Refused(f"Paddle models need paddle2onnx. Install it with `{create} && {install}`, {advice}")


def _cause(run: subprocess.CompletedProcess[bytes]) -> str:
    output = re.sub(r"\x1b\[[0-9;]*m", "", (run.stdout + run.stderr).decode(errors="replace"))
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    telling = list(dict.fromkeys(filter(_CAUSE.search, lines))) or lines[-1:]
    return (
        "; ".join(line.removeprefix("[ERROR]").strip()[:300] for line in telling[:4])
        or f"it ended with status {run.returncode}"
    )
