"""Runs narrowcast beside Triton, KServe and MLServer. `make bench` installs them."""

import argparse
import os
import shutil
import sys
import time
from pathlib import Path

from benchmarks.engines import OPENVINO
from benchmarks.render import render
from benchmarks.rig import LOAD_CORE, SERVER_CORE, WORK, Bench
from benchmarks.sections import lifecycle, overhead, real, rest
from benchmarks.servers import STORES
from benchmarks.workloads import real_models

SECTIONS = {
    section.__name__: section
    for section in (
        overhead.tiny,
        overhead.mlp,
        overhead.large,
        real.real,
        lifecycle.upload,
        lifecycle.scale,
        rest.encodings,
        rest.clients,
        rest.commands,
    )
}


def parse():
    meanings = {name: section.__doc__ for name, section in SECTIONS.items()}
    meanings |= {"all": "every section above", "render": "write the results into docs/performance.md"}
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    listing = "\n".join(f"{name}: {meaning}" for name, meaning in meanings.items())
    parser.add_argument("sections", nargs="+", choices=meanings, metavar="SECTION", help=listing)
    parser.add_argument("--models", nargs="+", choices=real_models(), default=real_models())
    parser.add_argument("--seconds", type=float, default=1.0, help="of each timed run (%(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="runs for each entrant (%(default)s)")
    parser.add_argument("--alone", action="store_true", help="for tuning: start no peers, and save nothing")
    parser.add_argument("--fresh", action="store_true", help="drop the kept conversions first")
    parser.add_argument(
        "--results", type=Path, default=WORK / "results.json", help="where results accumulate"
    )
    if LOAD_CORE == SERVER_CORE:
        parser.error("the benchmarks need two cores")
    options = parser.parse_args()
    if options.alone and "render" in options.sections:
        parser.error("--alone gives nothing to render")
    return options


def main():
    options = parse()
    os.sched_setaffinity(0, {LOAD_CORE})
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start would time the compiler
    if options.fresh:
        shutil.rmtree(STORES, ignore_errors=True)
    STORES.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.results, options.models, options.seconds, options.rounds, options.alone)
    for name, section in SECTIONS.items():
        if {name, "all"} & set(options.sections):
            bench.section, started = name, time.monotonic()
            with bench.attempt(name):
                section(bench)
            print(f"-- {name} took {time.monotonic() - started:.0f} s", flush=True)
    if "render" in options.sections:
        render(bench.results)
    if failures := [failure for failure in bench.failures if f"{OPENVINO}: Wrong" not in failure]:
        sys.exit("\n".join(["These failed, and have no figure:", *failures]))


if __name__ == "__main__":
    main()
