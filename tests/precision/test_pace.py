"""On an accelerator, candidates are timed as they will be served."""

import onnx
import pytest

import narrowcast
from narrowcast.precision.recipe import Recipe
from narrowcast.precision.samples import Samples
from narrowcast.precision.search import find_variant
from narrowcast.registry.build import Order
from narrowcast.registry.job import fulfil
from tests.networks import matrix, network, normal
from tests.precision.simulated import Accelerator

IO = "(float[n,t,16] x) => (float[n,t,16] y)"
BY_ROW = network(f"{IO} {{ y = MatMul(x, w) }}", w=matrix(16, 16))
COUPLED = network(f"{IO} {{ h = MatMul(x, w)  y = Softmax<axis=0>(h) }}", w=matrix(16, 16))
MIXED = Samples([{"x": normal(1, 2 + i % 5, 16, seed=i)} for i in range(40)], "rows")


def searched(folder, device, precision="auto", **options):
    onnx.save(BY_ROW, path := folder / "in.onnx")
    recipe = Recipe.parse(**options)
    return find_variant(path, MIXED, precision, recipe, device, folder / "v", lambda _: None, True)[1]


def by_job(path, device, monkeypatch):
    monkeypatch.setattr("narrowcast.registry.job.open_device", lambda *_, **__: device)
    order = Order(
        model=path,
        samples=None,
        recipe=Recipe(),
        precisions=("auto",),
        folder=path.parent / "v",
        device=device.name,
        threads=None,
        gpu_memory=None,
    )
    return dict(fulfil(order, lambda _: None))["auto"].build.report


def offline(path, device, monkeypatch):
    monkeypatch.setattr("narrowcast.precision.offline.open_device", lambda *_, **__: device)
    return narrowcast.convert(path, path.with_name("out.onnx"), precision="auto")


@pytest.mark.parametrize("convert", [by_job, offline])
@pytest.mark.parametrize(
    ("model", "chosen", "speedup", "limit"),
    [(BY_ROW, "fp16", 3.2, 32), (COUPLED, "tf32", 1.5, 1)],
    ids=["batched", "alone"],
)
def test_auto_times_what_will_be_served(convert, model, chosen, speedup, limit, tmp_path, monkeypatch):
    device = Accelerator(monkeypatch)
    onnx.save(model, tmp_path / "in.onnx")
    report = convert(tmp_path / "in.onnx", device, monkeypatch)
    assert (report.chosen, report.speedup) == (chosen, pytest.approx(speedup))
    assert {tuple(one.batch_limits) for one in device.loads} - {()} == {(limit,)}


def test_fp32_is_loaded_once_and_timed_at_one_shape(tmp_path, monkeypatch):
    device = Accelerator(monkeypatch)
    searched(tmp_path, device)
    (fp32,) = [one for one in device.loads if one.plan.precision == "fp32"]
    assert list(fp32.warm_runs) == [(32, 4, 16)]
    assert not any(one.open for one in device.loads)


@pytest.mark.parametrize(
    ("device", "options", "rows"),
    [
        ({}, {"shapes": "x=1x2x16:4x4x16:12x8x16"}, 12),
        ({"most_rows": 10}, {}, 8),
        ({"row_scale": 100}, {}, 8),
    ],
    ids=["range", "memory", "time"],
)
def test_the_batch_keeps_to_the_limits_of_service(device, options, rows, tmp_path, monkeypatch):
    device = Accelerator(monkeypatch, **device)
    assert searched(tmp_path, device, "fp16", **options).speedup
    timed = next(one for one in device.loads if one.plan.precision == "fp16" and one.batch_limits)
    assert max(timed.warm_runs)[0] == rows


def test_a_variant_that_fits_only_alone_serves_untimed(tmp_path, monkeypatch):
    report = searched(tmp_path, Accelerator(monkeypatch, room=1), "fp16")
    assert (report.executed, report.speedup) == ("fp16", None)


def test_the_kept_fp32_makes_room_for_a_draft(tmp_path, monkeypatch):
    class Shrinking(Accelerator):
        def load(self, graph):
            self.room = 1 if graph.plan.precision == "fp16" else 2
            return super().load(graph)

    assert searched(tmp_path, Shrinking(monkeypatch)).chosen == "fp16"
