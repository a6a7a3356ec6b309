"""The stream and buffer logic, on each asynchronous device."""

import threading
from contextlib import closing

import numpy as np
import pytest

from narrowcast.engines.base import Graph, RowSizes, RunPlan
from narrowcast.engines.failures import load_failure, run_failure
from narrowcast.engines.gate import Gate
from narrowcast.engines.ort import open_session, session_options
from narrowcast.engines.recordings import Recordings
from narrowcast.engines.staging import stage
from narrowcast.engines.stream_predictor import StreamPredictor
from narrowcast.errors import DeviceLost, Exhausted, InvalidInput
from tests.engines.helpers import device_or_skip, loaded, model_of, normal

W = normal(8, 4)


@pytest.fixture(params=["custom_cpu", "cuda"])
def predictor_of(request, tmp_path):
    """Without guards, which would wrap the predictor."""
    device = device_or_skip(request.param)
    if request.param == "cuda":
        pytest.importorskip("cupy")

    def load(model, **options):
        plan = RunPlan(engine=device.engines("fp32")[0], **options)
        return closing(device.load(Graph(stage(model, device, plan, tmp_path).path, plan)))

    return load


def linear():
    return model_of("(float[n, k, 8] x) => (float[n, k, 4] y) { y = MatMul(x, w) }", w=W)


def check(predictor, *shape):
    x = normal(*shape, seed=sum(shape))
    np.testing.assert_allclose(predictor.run({"x": x})["y"], x @ W, atol=1e-5, strict=True)


BUCKETS = [*range(1, 9), 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64]


@pytest.mark.parametrize(("limit", "rows"), [(1, [1]), (11, [*BUCKETS[:9], 11]), (1000, BUCKETS)])
def test_a_bounded_set_of_shapes_is_recorded_and_others_still_run(predictor_of, limit, rows):
    with predictor_of(linear()) as predictor:
        predictor.warm_up({"x": normal(1, 3, 8)}, limit)
        for count in (1, 3, 9, 300, 33):  # 300 rows outgrow the buffers that the recordings use
            check(predictor, count, 3, 8)
            check(predictor, count, 2, 8)
        check(predictor, 1, 3, 8)
        assert predictor.recorded_shapes == [{"x": (count, 3, 8)} for count in rows]


def test_a_shape_that_recurs_is_recorded_and_replayed_on_other_values(predictor_of):
    with predictor_of(linear()) as predictor:
        predictor.warm_up({"x": normal(1, 3, 8)}, 16)
        for rows in (9, 10, 9, 10):  # one bucket
            check(predictor, rows, 500, 8)
        for _ in range(3):
            check(predictor, 17, 500, 8)
        assert [one["x"] for one in predictor.recorded_shapes if one["x"][1] == 500] == [(10, 500, 8)]
        assert predictor.replays == 3
        check(predictor, 16, 3, 8)  # the buffers have grown since


def test_rows_are_padded_only_at_sizes_where_they_are_independent(predictor_of):
    longer_than_one = RowSizes(axes=(("x", 1),), shown=((2,),), exact=False)
    with predictor_of(linear(), row_sizes=longer_than_one) as predictor:
        predictor.warm_up({"x": normal(1, 3, 8)}, 16)
        for steps in (1, 1, 2, 2):
            check(predictor, 9, steps, 8)
        assert {one["x"] for one in predictor.recorded_shapes if one["x"][1] < 3} == {(9, 1, 8), (10, 2, 8)}


def test_endless_new_shapes_keep_a_bounded_number_of_recordings():
    recordings, made = Recordings(), 0
    for length in np.random.default_rng(0).integers(3000, size=100_000):
        shapes = (("x", (int(length),)),)
        if shapes not in recordings.kept and recordings.missed(shapes):
            recordings.keep(shapes, None)
            made += 1
        assert len(recordings.kept) <= 512
    assert made < 5000


@pytest.mark.parametrize("name", ["custom_cpu", "cuda"])
def test_a_size_that_values_set_is_never_recorded_whatever_it_is_called(name, tmp_path):
    text = "(float[n] x, int64[1] end) => (float[n] y) { y = Slice(x, start, end) }"
    device, x = device_or_skip(name), normal(6)
    with loaded(
        model_of(text, start=np.array([0])), device, device.engines("fp32")[0], tmp_path
    ) as predictor:
        predictor.warm_up({"x": x, "end": np.array([6])}, batch_limit=1)
        for end in (6, 6, 3):
            np.testing.assert_array_equal(predictor.run({"x": x, "end": np.array([end])})["y"], x[:end])


def test_rows_that_depend_on_each_other_are_never_padded(predictor_of):
    with predictor_of(model_of("(float[n] x) => (float[n] y) { y = Softmax<axis=0>(x) }")) as predictor:
        predictor.warm_up({"x": normal(4)}, batch_limit=1)
        assert predictor.recorded_shapes == [{"x": (4,)}]
        np.testing.assert_allclose(predictor.run({"x": np.zeros(3, np.float32)})["y"], [1 / 3] * 3, rtol=1e-5)


def test_a_bad_row_does_not_linger_in_the_padding(target, tmp_path):
    device, engine = target
    body = "{ i = ArgMax<axis=1, keepdims=0>(x) g = Gather(w, i) y = MatMul(g, same) }"
    model = model_of(f"(float[n, k] x) => (float[n, 4] y) {body}", w=W, same=np.eye(4, dtype=np.float32))
    one_hot = np.eye(9, dtype=np.float32)
    with closing(device.load(stage(model, device, RunPlan(engine=engine), tmp_path))) as predictor:
        predictor.warm_up({"x": one_hot[:1]}, batch_limit=4)
        with pytest.raises(InvalidInput):
            predictor.run({"x": one_hot[[0, 1, 2, 8]]})
        np.testing.assert_array_equal(predictor.run({"x": one_hot[[3, 4, 5]]})["y"], W[3:6])


@pytest.fixture
def example(tmp_path):
    """The example plug-in's module, and a maker of predictors from parts derived from its own."""
    import narrowcast_custom_cpu as module

    graph = stage(linear(), module.CustomCpu(), RunPlan(engine="custom"), tmp_path)
    session = open_session(graph, session_options(graph.plan, threads=1))

    def make(stream=module.ThreadStream, program=module.SessionProgram):
        return closing(StreamPredictor(stream, program(session), graph.plan))

    return module, make


def test_buffers_are_reused_and_one_thread_drives_the_stream(example):
    module, make = example
    sizes, threads = [], set()

    class Watched(module.ThreadStream):
        def allocate(self, size):
            sizes.append(size)
            return super().allocate(size)

        def enqueue(self, *work):
            threads.add(threading.current_thread())
            return super().enqueue(*work)

    with make(stream=Watched) as predictor:
        for rows in (40, 3, 40, 17):
            check(predictor, rows, 3, 8)
    assert sizes == [40 * 3 * 8 * 4]
    assert len(threads) == 1
    assert not threads.pop().is_alive()


def test_out_of_memory_fails_that_batch_and_nothing_else(example):
    module, make = example

    class Small(module.ThreadStream):
        def allocate(self, size):
            if size > 1024:
                raise MemoryError
            return super().allocate(size)

    with make(stream=Small) as predictor:
        predictor.warm_up({"x": normal(1, 3, 8)}, batch_limit=64)
        with pytest.raises(Exhausted):
            check(predictor, 100, 3, 8)
        check(predictor, 2, 3, 8)


def test_a_replay_that_gives_other_answers_is_not_used(example):
    module, make = example

    class Idle(module.SessionProgram):
        def recorder(self, stream):
            return lambda inputs, outputs: lambda: None

    with make(program=Idle) as predictor:
        predictor.warm_up({"x": normal(1, 3, 8)}, batch_limit=4)
        assert predictor.recorded_shapes == []
        check(predictor, 2, 3, 8)


def test_a_replay_that_repeats_the_answer_to_its_own_inputs_is_not_used(example):
    module, make = example

    class Frozen(module.SessionProgram):
        def recorder(self, stream):
            def record(inputs, outputs):
                then, now = self.launch(stream, inputs)["y"], outputs["y"]
                return lambda: stream.copy_on_device(now.buffer.address, then.buffer.address, now.nbytes)

            return record

    with make(program=Frozen) as predictor:
        predictor.warm_up({"x": normal(1, 3, 8)}, batch_limit=1)
        assert predictor.recorded_shapes == []
        check(predictor, 1, 3, 8)


def test_a_recorder_that_needs_the_largest_first_gets_nothing_after_warm_up(example):
    module, make = example
    asked = []

    class Ordered(module.SessionProgram):
        records_any_shape = False

        def recorder(self, stream):
            record = super().recorder(stream)
            return lambda inputs, outputs: asked.append(inputs["x"].shape[0]) or record(inputs, outputs)

    with make(program=Ordered) as predictor:
        predictor.warm_up({"x": normal(1, 3, 8)}, batch_limit=3)
        for _ in range(3):
            check(predictor, 2, 50, 8)
    assert asked == [3, 2, 1]


def test_one_who_holds_the_gate_alone_has_no_company():
    gate, inside, seen = Gate(), [], []

    def work(hold, mark):
        for _ in range(300):
            with hold():
                inside.append(mark)
                threading.Event().wait(0.0001)
                seen.append("".join(inside))
                inside.remove(mark)

    roles = [(gate.shared, "s")] * 3 + [(gate.alone, "A")] * 2
    threads = [threading.Thread(target=work, args=role) for role in roles]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == 1500
    assert {company for company in seen if "A" in company} == {"A"}


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUDA failure 700: an illegal memory access was encountered ; GPU=0", DeviceLost),
        ("cudaErrorLaunchFailure: unspecified launch failure", DeviceLost),
        ("CUDA failure 2: out of memory ; GPU=0", Exhausted),
        ("cudaErrorMemoryAllocation: out of memory", Exhausted),
        ("Available memory of 0 is smaller than requested bytes of 256", Exhausted),
        ("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED", Exhausted),
    ],
)
def test_device_errors_are_not_blamed_on_the_request(message, kind):
    assert type(run_failure(RuntimeError(message), {})) is kind
    assert type(load_failure(RuntimeError(message), "engine")) is kind
