import contextlib
import os
from pathlib import Path

import numpy as np

from tests.engines.helpers import install
from tests.harness import Server
from tests.networks import scaled
from tests.programs import wait_until
from tests.wire import Wire, output, request
from tests.workers.fragile_device import HOLD


class FragileServer(Server):
    """On the fragile device, with the models `double` and `triple`."""

    def __init__(self, folder, *arguments):
        install(folder, "fragile", {"fragile": "tests.workers.fragile_device:FragileDevice"})
        path = filter(None, [os.environ.get("PYTHONPATH"), str(folder), str(Path(__file__).parents[2])])
        environment = {"PYTHONPATH": os.pathsep.join(path), "FRAGILE_FOLDER": str(folder)}
        super().__init__("--device", "fragile", *arguments, env=environment)
        self.signs, self.wire = folder, Wire(self.grpc)
        self.upload("double", scaled(2))
        self.upload("triple", scaled(3))

    def __exit__(self, *_):
        self.wire.channel.close()
        super().__exit__()

    def send(self, model, value, **options):
        return self.wire.infer.future(request(model, row(value)), **options)

    def answer(self, model, value):
        return first(self.send(model, value))

    def started(self, model, value, **options):
        """A call that the device stops in, and the id of the worker that runs it."""
        for sign in self.signs.glob("running-*"):
            sign.unlink()
        call = self.send(model, value, **options)
        sign = wait_until(lambda: next(self.signs.glob("running-*"), None))
        return call, int(sign.name.partition("-")[2])

    @contextlib.contextmanager
    def holding(self, model, **options):
        """Keeps a run going until the block ends."""
        (self.signs / "hold").touch()
        try:
            yield self.started(model, HOLD, **options)
        finally:
            (self.signs / "hold").unlink()

    def worker_of(self, model):
        with self.holding(model) as (call, pid):
            pass
        call.result()
        return pid


def row(value):
    return {"x": np.full((1, 4), value, np.float32)}


def first(call):
    return output(call.result())[0, 0]


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False
