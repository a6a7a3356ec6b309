"""What fused transformer layers launch and copy."""

import onnx
import onnx_ir as ir
import pytest

import narrowcast
from benchmarks import exported
from tests.gpu_sim.support import session_of
from tests.gpu_sim.test_graphs import warm
from tests.test_exported import FORMS

PER_LAYER, BESIDES = 13, 12
FORMS = [form for form in FORMS if form[0] in ("bert_tiny", "vit_tiny", "dinov2_tiny")]


def converted(folder, form, monkeypatch, **options):
    """Kernels take no time here, so the first candidate is taken, as it is where nothing can be timed."""
    monkeypatch.setattr("narrowcast.precision.contest.Contest._speedup", lambda *_: None)
    name, exporter, attention = form
    onnx.save(exported.model(name, exporter, attention=attention), folder / "in.onnx")
    samples = exported.inputs(name, 4, 16)
    report = narrowcast.convert(
        folder / "in.onnx", folder / "out.onnx", device="cuda:0", samples=samples, **options
    )
    return onnx.load(folder / "out.onnx"), report


@pytest.mark.parametrize("form", FORMS, ids="-".join)
def test_fp16_layers_launch_few_kernels_and_read_nothing_from_the_host(
    form, gpu, any_results, tmp_path, monkeypatch
):
    model, report = converted(tmp_path, form, monkeypatch)
    session, layers = session_of(model), exported.NETWORKS[form[0]].layers
    for rows, tokens in ((1, 16), (3, 13)):
        feeds = exported.inputs(form[0], rows, tokens)
        session.run(None, feeds)
        with gpu.counting() as counts:
            session.run(None, feeds)
        assert counts.launches <= PER_LAYER * layers + BESIDES
        crossing = {
            kind: count for kind, count in counts.copies.items() if "pageable" in kind or "pinned" in kind
        }
        assert crossing == {"pageable to device": len(feeds), "device to pageable": 1}
    assert (
        "onnxruntime runs these as fused ops: 2 Attention, 2 BiasGelu, 5 SkipLayerNormalization"
        in report.notes
    )


@pytest.mark.parametrize("form", [form for form in FORMS if form[2] == "sdpa"], ids="-".join)
def test_a_staged_fused_model_is_replayed(form, gpu, any_results, tmp_path, monkeypatch):
    model, feeds = ir.from_proto(converted(tmp_path, form, monkeypatch)[0]), exported.inputs(form[0], 2, 16)
    with warm(model, feeds, 2, tmp_path / "staged", "fp16") as predictor, gpu.counting() as counts:
        predictor.run(feeds)
    assert counts.launches == counts.replays.total() == 1
    assert counts.replayed.total() <= PER_LAYER * exported.NETWORKS[form[0]].layers + BESIDES


def test_a_text_longer_than_the_table_of_positions_fails(any_results, tmp_path, monkeypatch):
    """At twice the length, a kernel that only compared the numbers of elements would wrap around."""
    session = session_of(converted(tmp_path, ("bert_tiny", "dynamo", "sdpa"), monkeypatch)[0])
    for tokens in (129, 256):
        with pytest.raises(Exception, match="SkipLayerNormalization"):
            session.run(None, exported.inputs("bert_tiny", 2, tokens))


def test_the_report_names_no_attention_where_none_was_fused(any_results, tmp_path, monkeypatch):
    _, report = converted(tmp_path, ("vit_tiny", "dynamo", "eager"), monkeypatch, black_list="Softmax")
    assert not any("Attention" in note for note in report.notes)


def test_attention_runs_on_a_kernel_that_needs_no_plan_for_a_new_length(
    gpu, any_results, tmp_path, monkeypatch
):
    model = ir.from_proto(converted(tmp_path, ("bert_tiny", "dynamo", "sdpa"), monkeypatch)[0])
    feeds = exported.inputs("bert_tiny", 2, 16)
    with warm(model, feeds, 2, tmp_path / "staged", "fp16") as predictor, gpu.counting() as counts:
        predictor.run(exported.inputs("bert_tiny", 2, 24))
    assert counts.kernels_named("attention_kernel") == 2, counts.kernels
    assert not counts.created["cudnn plan"]
