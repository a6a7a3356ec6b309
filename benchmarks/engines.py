"""The engines called in this process, on the server's core, with no server around them."""

from functools import partial

import numpy as np

from benchmarks.rig import looping, on_server_core, seconds_of

ORT, OPENVINO = "onnxruntime in process", "OpenVINO bf16 in process"
BY_HAND = 0.1  # nothing repairs a model lowered by hand, so this only catches a wrong answer
OPENVINO_BF16 = {"INFERENCE_PRECISION_HINT": "bf16", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}


def compile_bf16(work, feed):
    """With static shapes, which OpenVINO runs fastest."""
    import openvino  # only after narrowcast, which switches its telemetry off

    core = openvino.Core()
    model = core.read_model(work.path)
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    return core.compile_model(model, "CPU", OPENVINO_BF16)


def onnxruntime_fp32(work, in_flight):
    return _fastest(work, in_flight, lambda feed: partial(work.session, feed))


def openvino_bf16(work, in_flight):
    def prepare(feed):
        infer = compile_bf16(work, feed).create_infer_request().infer
        results = infer(feed)
        first_row = {name: results[name][:1] for name in work.session.outputs}
        work.check([first_row], BY_HAND)
        return partial(infer, feed, share_inputs=True, share_outputs=True)

    return _fastest(work, in_flight, prepare)


def _fastest(work, in_flight, prepare):
    """A runner at the best batch size of 1, 8 and 32. It stops growing once a call takes 0.2 s."""
    trials = []
    with on_server_core():
        for rows in (size for size in (1, 8, 32) if size <= in_flight):
            feeds = work.feeds[:rows]
            call = prepare({name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
            seconds = min(seconds_of(call) for _ in range(3))
            trials.append((seconds / rows, rows, call))
            if seconds > 0.2:
                break
    _, rows, call = min(trials)
    return on_server_core()(looping(call, rows))
