"""Reads what a process has done on the stand-in, and breaks its GPUs. native/ledger.h is the other side."""

import ctypes
import os
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

ILLEGAL_ADDRESS = 700

_ENTRY = struct.Struct("q504s")  # the header is as long, and starts with the number of entries
_MEMORY_LIMIT, _STICKY_ERROR, _BREAKS_AT = 8, 16, 24  # places in the header


@dataclass
class Counts:
    """Each table leaves out its zeros."""

    kernels: Counter[str] = field(default_factory=Counter)  # launched one by one, by C++ name or library call
    captured: Counter[str] = field(default_factory=Counter)  # kernels that went into a capture instead
    replayed: Counter[str] = field(default_factory=Counter)  # kernels that launches of graphs ran
    captures: Counter[str] = field(default_factory=Counter)  # begun: "global", "thread-local", "relaxed"
    replays: Counter[int] = field(default_factory=Counter)  # launches of graphs, by number of kernel nodes
    # "fill", or "A to B" with "device", "pinned" and "pageable". Those that graphs ran are included.
    copies: Counter[str] = field(default_factory=Counter)
    copied_bytes: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)  # by the function in which the host waited
    allocations: Counter[str] = field(default_factory=Counter)  # "device", "pinned"
    frees: Counter[str] = field(default_factory=Counter)
    memory: Counter[int | str] = field(default_factory=Counter)  # bytes held, by GPU, and "pinned"
    # "stream", "event", "graph", "executable graph", "cublas handle", "cudnn handle"
    alive: Counter[str] = field(default_factory=Counter)
    created: Counter[str] = field(default_factory=Counter)  # the same, and "cudnn plan"
    contexts: Counter[int] = field(default_factory=Counter)  # the GPUs that the process has touched
    unimplemented: Counter[str] = field(default_factory=Counter)  # each is a fault as well
    faults: Counter[str] = field(default_factory=Counter)

    @property
    def launches(self) -> int:
        """A graph's launch counts as one."""
        return self.kernels.total() + self.replays.total()

    def kernels_named(self, part: str) -> int:
        """How many kernels with `part` in their name ran, alone or in graphs."""
        return sum(number for name, number in (self.kernels + self.replayed).items() if part in name)


class Ledger:
    """Of this process, or of another that has loaded the stand-in. It outlasts the process."""

    def __init__(self, pid: int | None = None) -> None:
        if pid is None:
            ctypes.CDLL("libcudart.so.13")  # makes the file
        self.pid = pid or os.getpid()
        self._path = _folder() / str(self.pid)

    @classmethod
    def all(cls) -> list["Ledger"]:
        """Of every process under this run of tests.gpu_sim.run."""
        return [cls(int(path.name)) for path in _folder().iterdir()]

    def counts(self) -> Counts:
        """Since the process began."""
        counts = Counts()
        with self._path.open("rb") as file:
            length = int.from_bytes(file.read(_ENTRY.size)[:8], "little")
            entries = file.read(length * _ENTRY.size)
        for value, key in _ENTRY.iter_unpack(entries):
            table, name = key.rstrip(b"\0").decode().split(" ", 1)
            if value:
                getattr(counts, table)[int(name) if name.isdigit() else name] = value
        return counts

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        """Once the block ends, the result holds what changed in it. `memory` and `alive` can be negative."""
        before, change = self.counts(), Counts()
        try:
            yield change
        finally:
            for table, after in vars(self.counts()).items():
                after.subtract(getattr(before, table))
                getattr(change, table).update({name: value for name, value in after.items() if value})

    def limit_memory(self, size: int | None) -> None:
        """Gives each GPU `size` bytes in all, or its 80 GiB again."""
        self._write(_MEMORY_LIMIT, struct.pack("q", size or 0))

    def break_gpus(self, error: int = ILLEGAL_ADDRESS, *, at: str = "") -> None:
        """Starts a sticky error: now, or at the next kernel with `at` in its name, such as "cublas"."""
        self._write(_BREAKS_AT, struct.pack("487sx", at.encode()))
        self._write(_STICKY_ERROR, struct.pack("q", error))

    def mend_gpus(self) -> None:
        """Ends a sticky error, as only a restart would on a real GPU."""
        self._write(_STICKY_ERROR, bytes(8))

    def _write(self, place: int, data: bytes) -> None:
        with self._path.open("r+b") as file:
            os.pwrite(file.fileno(), data, place)


def all_faults() -> Counter[str]:
    """Those of every process, ended ones too."""
    return sum((ledger.counts().faults for ledger in Ledger.all()), Counter())


def _folder() -> Path:
    return Path(os.environ["GPU_SIM_LEDGERS"])
