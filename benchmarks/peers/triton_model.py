"""The model.py of Triton's Python backend. A batch of requests is one call to the engine."""

import json
import os
import sys

# Triton replaces PYTHONPATH. Its venv must come first: with numpy 2, every output comes back empty.
sys.path.insert(0, os.environ["VENV_PACKAGES"])
sys.path.insert(0, os.environ["PEER_SOURCES"])

import numpy as np
import triton_python_backend_utils as triton
from session import Session


class TritonPythonModel:
    def initialize(self, arguments):
        self.session = Session(json.loads(arguments["model_config"])["parameters"]["path"]["string_value"])

    def execute(self, requests):
        feeds = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        if len(feeds) == 1:
            return [respond(self.session(feeds[0]))]
        outputs = self.session({name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
        responses, end = [], 0
        for feed in feeds:
            start, end = end, end + len(feed[self.session.inputs[0]])
            responses.append(respond({name: array[start:end] for name, array in outputs.items()}))
        return responses


def respond(outputs):
    return triton.InferenceResponse([triton.Tensor(name, array) for name, array in outputs.items()])
