import io
from html.parser import HTMLParser

from rich.console import Console

from narrowcast.cli.report_view import print_report, report_html, summary_line
from narrowcast.precision.report import KeptNode, OutputError, Report

ODD_NAME = "[bold]<script>alert(1)</script>[/nothing]"


def variant(precision, error, speedup, **changes):
    output = OutputError(
        name="logits", error=error, slice_error=error * 2, worst_row=error * 3, top_class_agreement=1
    )
    fields = {
        "precision": precision,
        "chosen": precision,
        "executed": precision,
        "engine": "openvino",
        "device": "cpu",
        "tolerance": 0.02,
        "samples": "64 samples from a.npz",
        "sample_rows": 32,
        "outputs": [output],
        "speedup": speedup,
        "weight_bytes": 50 << 20,
        "lowered_share": 0.9999,
    }
    live = {
        "error": error,
        "state": "ready",
        "default": False,
        "demoted": False,
        "live_error": None,
        "twin_bytes": 0,
    }
    return Report(**fields | changes).model_dump(mode="json") | live


def report():
    kept = [
        KeptNode(name=f"norm{n}", op="LayerNormalization", precision="fp32", reason="a norm")
        for n in range(25)
    ]
    kept.append(KeptNode(name=ODD_NAME, op="Conv", precision="bf16", reason="repair"))
    variants = [
        variant("fp32", 0, None, outputs=[], lowered_share=0) | {"default": True},
        variant("bf16", 0.007, 2.1, kept=kept)
        | {"demoted": True, "live_error": 0.04, "twin_bytes": 100 << 20},
        variant("fp16", 0.001, 0.97, executed="fp32", samples="64 generated inputs", tolerance=0.01),
        variant("auto", 0.015, 2.9, chosen="int8", executed="int8+bf16", notes=["a note\x1b[2J"]),
        {"precision": "int8", "state": "refused", "reason": f"error 0.31 at {ODD_NAME}"},
    ]
    return {"model": "classifier", "version": 3, "batching": "on: rows are independent", "variants": variants}


def printed(content, width=120):
    console = Console(file=io.StringIO(), width=width)
    print_report(content, console)
    return console.file.getvalue()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_summary_lines():
    fp32, bf16, fp16, auto, int8 = map(summary_line, report()["variants"])
    assert fp32 == "fp32: 50.0 MiB of weights, on openvino (cpu)"
    assert bf16.startswith("bf16: error 0.007 (tolerance 0.02), 2.10x the speed of fp32, 99.9% of")
    assert "executed: fp32" in fp16 and "generated" in fp16
    assert "executed" not in bf16 and "generated" not in bf16
    assert auto.startswith("auto (int8): ")
    assert int8.startswith("int8: refused: error 0.31")


def test_tables_group_nodes_and_keep_names_as_text():
    text = printed(report())
    for expected in (
        "classifier, version 3",
        "ready, demoted",
        "and 22 more",
        "executed: fp32",
        "100.0 MiB more",
    ):
        assert expected in text
    assert text.count(ODD_NAME) == 2
    assert "\x1b" not in text


def test_an_offline_report_has_no_version_or_state():
    offline = Report(
        **{key: value for key, value in report()["variants"][1].items() if key in Report.model_fields}
    )
    content = {"model": "m.onnx", "variants": [offline.model_dump(mode="json")]}
    assert "converted" in printed(content)
    assert "m.onnx" in Page(report_html(content)).text


def test_the_page_is_self_contained_and_lists_every_node():
    page = Page(report_html(report()))
    assert not [tag for tag, found in page.tags if tag == "script" or found.keys() & {"src", "href"}]
    assert page.text.count(ODD_NAME) == 2
    assert all(f"norm{n} " in page.text for n in range(25))


def test_the_plot_puts_error_across_and_speed_up():
    circles = [found for tag, found in Page(report_html(report())).tags if tag == "circle"]
    fp16, fp32, bf16, auto = ((float(circle["cx"]), float(circle["cy"])) for circle in circles)
    assert fp32[0] < fp16[0] < bf16[0] < auto[0]
    assert fp16[1] > fp32[1] > bf16[1] > auto[1] > 0


def test_an_infinite_error_is_shown_but_not_plotted():
    content = {"model": "m", "variants": [variant("fp16", float("inf"), 1.0)]}
    assert "inf" in printed(content)
    assert "no plot" in Page(report_html(content)).text
