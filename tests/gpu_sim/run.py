"""Runs a command on the stand-in, which its child processes inherit.

python -m tests.gpu_sim.run [--gpus N] [--any-results] COMMAND...
"""

import argparse
import os
import platform
import shutil
import sys
from pathlib import Path

from tests.gpu_sim import build


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_sim.run")
    parser.add_argument("--gpus", type=int, default=2)
    parser.add_argument("--any-results", action="store_true", help="let every comparison of results pass")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("a command is required")
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        print("gpu_sim: skipped, because onnxruntime's CUDA provider is installed only on x86-64 Linux")
        return
    _prepend("LD_LIBRARY_PATH", build.libraries())
    _prepend("PYTHONPATH", build.HERE / "startup", build.packages())
    _prepend("PATH", Path(sys.executable).parent)
    os.environ.update(GPU_SIM_GPUS=str(arguments.gpus), GPU_SIM_LEDGERS=str(_new_ledger_folder()))
    if arguments.any_results:
        os.environ["GPU_SIM_ANY_RESULTS"] = "1"
    os.execvp(arguments.command[0], arguments.command)


def _prepend(variable: str, *folders: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def _new_ledger_folder() -> Path:
    """The command takes over this process, so it is a later run that removes the folder."""
    own = build.CACHE / "ledgers" / str(os.getpid())
    for folder in own.parent.glob("*"):
        if folder == own or not Path("/proc", folder.name).exists():
            shutil.rmtree(folder, ignore_errors=True)
    own.mkdir(parents=True)
    return own


if __name__ == "__main__":
    main()
