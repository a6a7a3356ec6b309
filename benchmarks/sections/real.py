"""Real models, with real weights and inputs."""

from functools import partial

from benchmarks import engines, load, workloads
from benchmarks.rig import Wrong
from benchmarks.sections.overhead import entrants
from benchmarks.servers import AUTO, BF16, FP32, LOOSE, Narrowcast, peers, suited

LOWERED = {BF16: ("bf16", 0.02), AUTO: ("auto", 0.02), LOOSE: ("auto", 0.05)}


def real(bench):
    """real models at fp32, bf16 and auto, and sentences of mixed length"""
    for name in bench.models:
        with bench.attempt(name):
            one_model(bench, workloads.real(name), workloads.mixed(name))


def one_model(bench, work, sentences):
    with Narrowcast(work.name) as server:
        exact, lowered = {FP32: server.upload(work)}, {}
        for label, (precision, tolerance) in LOWERED.items():
            with bench.attempt(f"{work.name}: {label}"):
                name = f"{work.name}-{precision}-{tolerance * 100:.0f}"
                endpoint = server.upload(work, precision, name, tolerance=tolerance)
                error, _ = load.verify(endpoint, work, tolerance)
                lowered[label] = endpoint, tolerance
                bench.results["variants"][f"{work.name}, {label}"] = variant(server, endpoint) | {
                    "unseen": error
                }

        def ours(kind, requests, in_flight):
            """A variant that could not be built, or was over its tolerance, enters only to fail."""

            def enter(label):
                if label not in lowered:
                    raise Wrong("it did not pass its check")
                endpoint, tolerance = lowered[label]
                run = kind(endpoint, requests, in_flight, tolerance)
                return partial(undemoted, server, endpoint, run)

            return {label: partial(enter, label) for label in LOWERED}

        with peers(bench, [work], [work]) as others:
            exact |= others[work.name]
            for n in (1, 32):
                in_process = {
                    engines.ORT: partial(engines.onnxruntime_fp32, work, n),
                    engines.OPENVINO: partial(engines.openvino_bf16, work, n),
                }
                served = ours(checked, work, n) | entrants(load.unary, suited(exact, n), work, n)
                bench.race(f"{work.name}, {n} in flight", served | in_process, n)
            if sentences.feeds:
                served = {AUTO: ours(load.varied, sentences, 32)[AUTO]} | entrants(
                    load.varied, exact, sentences, 32
                )
                bench.race(f"{work.name}, mixed lengths", served)


def checked(endpoint, work, in_flight, tolerance):
    """For a variant that has passed on every row. A few rows alone may be worse than the whole."""
    return load.unary(endpoint, work, in_flight, 3 * tolerance)


def variant(server, endpoint):
    report = next(one for one in server.client.report(endpoint.model)["variants"] if one.get("default"))
    return {key: report[key] for key in ("executed", "engine", "error", "lowered_share", "demoted")}


def undemoted(server, endpoint, run, count):
    rate = run(count)
    if variant(server, endpoint)["demoted"]:
        raise Wrong("it was demoted, so fp32 answered")
    return rate
