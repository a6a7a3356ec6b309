"""Writes the results into the marked places of docs/performance.md, and draws its plot."""

import math
import re
from html import escape
from statistics import median

from benchmarks import targets
from benchmarks.rig import ROOT, figure
from benchmarks.servers import AUTO, FP32, LOOSE

PAGE = ROOT / "docs" / "performance.md"
BARS = {FP32: "#8c959f", AUTO: "#0969da", LOOSE: "#bc4c00"}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def spread(low, high):
    return f"{figure(low)} to {figure(high)}" if low != high else ""


def target_row(target):
    got, goal = target.figure, "none"
    for words, bound in (("at least", target.at_least), ("at most", target.at_most)):
        if bound is not None:
            goal = f"{words} {bound:,}{target.unit}"
    if math.isnan(got.value):
        return target.work, goal, "no figure", "", ""
    verdict = {True: "yes", False: "**no**", None: ""}[target.met]
    return target.work, goal, figure(got.value) + target.unit, spread(got.low, got.high), verdict


def cell(runs):
    if not runs:
        return "" if runs is None else "**failed**"
    return f"{figure(median(runs))} ({spread(min(runs), max(runs))})".removesuffix(" ()")


def measured(rows):
    """One table for each section. Rows that share no column with it start another."""
    groups = []
    for row, held in rows.items():
        names = held["runs"].keys()
        group = next((g for g in groups if g[0] == held["section"] and g[1].keys() & names), None)
        if not group:
            groups.append(group := (held["section"], {}, {}))
        group[1].update(dict.fromkeys(names))
        group[2][row] = held
    parts = []
    for section, names, members in groups:
        lines = [
            [row, held["unit"], *(cell(held["runs"].get(n)) for n in names)] for row, held in members.items()
        ]
        parts.append(table([f"`{section}`", "Unit", *names], lines))
    return "\n\n".join(parts)


def hardware(results):
    machine, rows = results["machine"], results["rows"].values()
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    methods = sorted({f"{row['rounds']} x {row['seconds']:g} s at `{row['commit']}`" for row in rows})
    facts = [("CPU", machine["cpu"]), ("Its flags", ", ".join(machine["flags"])), ("Libraries", versions)]
    return table(["Measured with", ""], [*facts, ("Runs", "; ".join(methods))])


def variants(results):
    header = ["Variant", "Executed", "Engine", "Lowered", "Error on the samples", "Error on unseen inputs"]
    rows = [
        [
            name,
            one["executed"],
            one["engine"],
            f"{one['lowered_share']:.0%}",
            figure(one["error"]),
            figure(one["unseen"]),
        ]
        for name, one in results["variants"].items()
    ]
    return table(header, rows)


def plot(runs, cpu):
    """Bars of throughput over the best peer's, with whiskers for the spread."""
    rows = [row for row, held in runs.rows.items() if held["section"] in ("real", "mlp")]
    ratios = {row: {name: runs.ratio(row, name, *targets.PEERS) for name in BARS} for row in rows}
    ratios = {row: {n: f for n, f in bars.items() if not math.isnan(f.value)} for row, bars in ratios.items()}
    left, y = 200, 62
    scale = 480 / max([2, *(one.high for bars in ratios.values() for one in bars.values())])

    def text(x, y, words, style=""):
        return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'

    parts = [
        text(
            10,
            20,
            f"Throughput over the best peer (serving fp32), on one core of {cpu}",
            'font-weight="bold"',
        )
    ]
    for index, (name, colour) in enumerate(BARS.items()):
        parts.append(text(left + 160 * index, 44, f"■ {name}", f'fill="{colour}"'))
    for row, bars in ratios.items():
        parts.append(text(left - 8, y + 7 * len(bars) + 4, row, 'text-anchor="end"'))
        for name, one in bars.items():
            low, high = left + one.low * scale, left + one.high * scale
            parts.append(
                f'<rect x="{left}" y="{y}" width="{one.value * scale:.0f}" height="12" fill="{BARS[name]}"/>'
            )
            parts.append(f'<path d="M{low:.0f} {y + 6}H{high:.0f}" stroke="black"/>')
            parts.append(text(high + 5, y + 10, f"{one.value:.2f}x"))
            y += 14
        y += 10
    parts.append(f'<path d="M{left + scale:.0f} 54V{y}" stroke="black" stroke-dasharray="3"/>')
    parts.append(text(left + scale, y + 14, "best peer", 'text-anchor="middle"'))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 740 {y + 24}" width="740" '
    opening += 'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, *parts, "</svg>\n"])


def render(results, page=PAGE):
    runs = targets.Runs(results)
    places = {"hardware": hardware(results), "variants": variants(results), "measured": measured(runs.rows)}
    for group in (targets.real_targets, targets.overhead_targets, targets.lifecycle_targets):
        header = ["Work", "Target", "Measured", "Spread", "Met"]
        places[group.__name__] = table(header, map(target_row, group(runs)))
    places["plot"] = "![Throughput over the best peer, by model](performance.svg)"
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda found: f"{found[1]}{places[found[2]]}\n{found[3]}", page.read_text()))
    page.with_suffix(".svg").write_text(plot(runs, results["machine"]["cpu"]))
