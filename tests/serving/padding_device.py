"""A plug-in that asks for padded lengths, as a GPU does, and writes down the shapes that it is given."""

import json
import os
import time
from pathlib import Path

from narrowcast.engines.base import Device
from narrowcast.engines.ort import cpu_predictors
from narrowcast.engines.wrapper import Wrapper


class Watched(Wrapper):
    def run(self, feeds):
        folder = Path(os.environ["WATCHED_FOLDER"])
        with (folder / "runs").open("a") as runs:
            print(json.dumps(next(iter(feeds.values())).shape), file=runs)
        while (folder / "hold").exists():
            time.sleep(0.005)
        return self.inner.run(feeds)


class PaddingDevice(Device):
    pads_lengths = True

    def supports(self, op, dtype, opset):
        return True

    def engines(self, precision):
        return ("watched",)

    def load(self, graph):
        return Watched(cpu_predictors(graph, 1)[0])
