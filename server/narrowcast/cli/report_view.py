"""A model's report as one line, as tables, and as a web page. Names from a model are always plain text."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from narrowcast.logs import printable

Json = dict[str, Any]

_OVERVIEW = ("variant", "state", "executed", "error", "tolerance", "speed-up", "weights", "lowered")
_OUTPUTS = ("output", "error", "95% of slices", "worst row", "top class kept")
_NAMES_SHOWN = 3  # of each group of nodes, in a terminal


def summary_line(variant: Json) -> str:
    if not _is_measured(variant):
        return printable(
            f"{variant['precision']}: {variant['state']}: {variant.get('reason') or 'not measured'}"
        )
    parts = []
    if variant["precision"] != "fp32":
        parts.append(f"error {_error(_worst(variant))} (tolerance {_error(variant['tolerance'])})")
        if variant["speedup"] is not None:
            parts.append(f"{_speed(variant['speedup'])} the speed of fp32")
        parts.append(f"{_share(variant['lowered_share'])} of the arithmetic lowered")
    parts += [
        f"{_bytes(variant['weight_bytes'])} of weights",
        f"on {variant['engine']} ({variant['device']})",
    ]
    if variant["executed"] == "fp32" != variant["chosen"]:
        parts.append("executed: fp32 (this hardware widens it)")
    if "generated" in variant["samples"]:
        parts.append(f"checked on {variant['samples']}")
    return printable(f"{_label(variant)}: {', '.join(parts)}")


def print_report(report: Json, console: Console) -> None:
    console.print(_text(_title(report), "bold"))
    if report.get("batching"):
        console.print(_text(f"Batching: {report['batching']}"))
    console.print(_table(_OVERVIEW, map(_overview, report["variants"]), numbers_from=3))
    for variant in report["variants"]:
        console.print(_text(_label(variant), "bold"))
        for topic, words in _facts(variant):
            console.print(Text.assemble((f"  {topic}: ", "dim"), _text(words)))
        if outputs := _outputs(variant):
            console.print(_table(_OUTPUTS, outputs, numbers_from=1))
        if groups := _kept(variant):
            rows = [(kept, reason, _some(nodes)) for kept, reason, nodes in groups]
            console.print(_table(("kept in", "reason", "nodes"), rows, numbers_from=3))
        elif not outputs:
            console.print()


def report_html(report: Json) -> str:
    """One page that loads nothing and runs nothing."""
    import jinja2

    source = files(__package__).joinpath("templates/report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    variants = [
        {"overview": _overview(each), "facts": _facts(each), "outputs": _outputs(each), "kept": _kept(each)}
        for each in report["variants"]
    ]
    page: str = template.render(
        title=_title(report),
        batching=report.get("batching"),
        overview_heads=_OVERVIEW,
        output_heads=_OUTPUTS,
        variants=variants,
        plot=_plot(report["variants"]),
    )
    return page


def _is_measured(variant: Json) -> bool:
    return "tolerance" in variant


def _title(report: Json) -> str:
    return (
        f"{report['model']}, version {report['version']}" if report.get("version") else str(report["model"])
    )


def _label(variant: Json) -> str:
    asked, chosen = variant["precision"], variant.get("chosen", variant["precision"])
    return str(asked) if asked == chosen else f"{asked} ({chosen})"


def _worst(variant: Json) -> float:
    # JSON carries an infinite error as a string.
    return max((float(output["error"]) for output in variant["outputs"]), default=0.0)


def _overview(variant: Json) -> tuple[str, ...]:
    flags = (flag for flag in ("default", "demoted") if variant.get(flag))
    state = ", ".join((variant.get("state", "converted"), *flags))
    if not _is_measured(variant):
        return (_label(variant), state, *"-" * (len(_OVERVIEW) - 2))
    return (
        _label(variant),
        state,
        variant["executed"],
        _error(_worst(variant)),
        _error(variant["tolerance"]),
        _speed(variant["speedup"]),
        _bytes(variant["weight_bytes"]),
        _share(variant["lowered_share"]),
    )


def _facts(variant: Json) -> list[tuple[str, str]]:
    if not _is_measured(variant):
        return [(variant["state"], variant.get("reason") or "not measured")]
    facts = [("engine", f"{variant['engine']} on {variant['device']}, ready in {variant['seconds']:.1f} s")]
    if variant["executed"] == "fp32" != variant["chosen"]:
        facts.append(("executed", f"fp32, since this hardware widens {variant['chosen']} again"))
    rows = variant["sample_rows"]  # a note says so where they were not held out
    measured = f"; errors are from {rows} row{'s' * (rows > 1)}" if rows else ""
    facts.append(("samples", variant["samples"] + measured))
    if variant.get("live_error") is not None:
        facts.append(("error on live requests", _error(variant["live_error"])))
    if variant.get("demoted"):
        facts.append(
            ("demoted", "it drifted on live requests, so fp32 answers; `narrowcast promote` undoes this")
        )
    if variant.get("twin_bytes"):
        facts.append(("fp32 twin", f"{_bytes(variant['twin_bytes'])} more, for fallback and live checks"))
    if variant["cpu_nodes"]:
        facts.append(("left to the CPU", _some(variant["cpu_nodes"])))
    return [*facts, *(("note", note) for note in variant["notes"])]


def _outputs(variant: Json) -> list[tuple[str, ...]]:
    return [
        (
            output["name"],
            *(_error(output[figure]) for figure in ("error", "slice_error", "worst_row")),
            _share(output["top_class_agreement"]),
        )
        for output in variant.get("outputs", ())
    ]


def _kept(variant: Json) -> list[tuple[str, str, list[str]]]:
    """The nodes kept in a higher precision, by precision and reason."""
    groups = defaultdict(list)
    for node in variant.get("kept", ()):
        groups[node["precision"], node["reason"]].append(f"{node['name']} ({node['op']})")
    return [(precision, reason, names) for (precision, reason), names in groups.items()]


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _error(value: float | str) -> str:
    return f"{float(value):.3g}"


def _speed(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _share(value: float | None) -> str:
    # Rounded down, so that 100% means all.
    return "-" if value is None else f"{math.floor(value * 1000 + 1e-9) / 10:g}%"


def _bytes(count: int) -> str:
    unit = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**unit:.1f} {('KiB', 'MiB', 'GiB')[unit - 1]}" if unit else f"{count} B"


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, head in enumerate(heads):
        table.add_column(head, justify="right" if index >= numbers_from else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _plot(variants: list[Json]) -> Json | None:
    """Places from 0 to 1: error across, speed upwards. None if nothing but fp32 was timed."""
    timed = [
        (variant, _worst(variant), variant["speedup"])
        for variant in variants
        if _is_measured(variant) and variant["precision"] != "fp32" and variant["speedup"] is not None
        if math.isfinite(_worst(variant))
    ]
    if not timed:
        return None
    across = _ticks(max(max(error, variant["tolerance"]) for variant, error, _ in timed))
    up = _ticks(max(1.0, *(speed for _, _, speed in timed)) * 1.1)
    points: list[Json] = [{"label": "fp32", "x": 0.0, "y": 1 / up[-1], "limit": 0.0, "hint": "the reference"}]
    points += [
        {
            "label": _label(variant),
            "x": error / across[-1],
            "y": speed / up[-1],
            "limit": variant["tolerance"] / across[-1],
            "hint": summary_line(variant),
        }
        for variant, error, speed in timed
    ]
    placed: list[Json] = []
    for point in sorted(points, key=lambda point: point["y"]):
        # A label moves up past those of its neighbours.
        taken = [other["label_y"] + 0.05 for other in placed if abs(other["x"] - point["x"]) < 0.15]
        placed.append(point | {"label_y": max([point["y"], *taken])})
    return {
        "points": placed,
        "across": [(tick / across[-1], f"{tick:.3g}") for tick in across],
        "up": [(tick / up[-1], f"{tick:.3g}x") for tick in up],
    }


def _ticks(largest: float) -> list[float]:
    """Round numbers from 0 to just past `largest`."""
    largest = largest or 1.0
    decade = 10 ** math.floor(math.log10(largest / 6))
    step = next(decade * factor for factor in (1, 2, 5, 10) if largest / (decade * factor) <= 6)
    return [step * index for index in range(math.ceil(largest / step - 1e-9) + 1)]
