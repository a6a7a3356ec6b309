"""The other ways in: encodings, clients and commands."""

import asyncio
import subprocess
import sys
from functools import partial

from benchmarks import load, workloads
from benchmarks.rig import PINNED, WORK, looping, seconds_of
from benchmarks.sections.overhead import entrants, triton_only, tritonclient_loop
from benchmarks.servers import US, Narrowcast, peers
from narrowcast_client import AsyncClient


def encodings(bench):
    """HTTP JSON, typed contents and BYTES, small and large"""
    floats = {"4 floats": workloads.negate(4), "65,536 floats": workloads.negate(1 << 16)}
    texts = {"1 string": workloads.echo(1), "4,096 strings": workloads.echo(4096)}
    works = [floats["4 floats"], texts["1 string"]]
    with peers(bench, works) as others, Narrowcast("encodings") as server:
        numbers, strings = ({US: server.upload(work), **others[work.name]} for work in works)
        for size, work in floats.items():
            bench.race(f"HTTP JSON, {size}", entrants(load.http, numbers, work, 4, binary=False), 4)
            bench.race(f"typed contents, {size}", entrants(load.unary, numbers, work, 4, typed=True), 4)
        for size, work in texts.items():
            bench.race(f"BYTES, {size}", entrants(load.unary, triton_only(strings), work, 4), 4)


def blocking(client, work):
    call = partial(client.infer, work.name, work.feeds[0])
    work.check([call()])
    return looping(call)


def awaiting(loop, client, work):
    async def calls(count):
        for _ in range(count):
            answer = await client.infer(work.name, work.feeds[0])
        return answer

    work.check([loop.run(calls(1))])
    return lambda count: count / seconds_of(lambda: loop.run(calls(count)))


def clients(bench):
    """Client, AsyncClient and tritonclient on narrowcast, one call at a time"""
    with Narrowcast("encodings") as server, asyncio.Runner() as loop:
        client = AsyncClient(server.addresses["grpc"])
        for size, work in {"4 floats": workloads.negate(4), "4 MiB": workloads.negate(1 << 20)}.items():
            callers = {
                "Client": partial(blocking, server.client, work),
                "AsyncClient": partial(awaiting, loop, client, work),
                "tritonclient": partial(tritonclient_loop, server.upload(work), work),
            }
            bench.race(f"one call at a time, {size}", callers)
        loop.run(client.close())


def commands(bench):
    """--help, importing the client, upload, convert and report"""

    def record(row, *arguments, rounds=bench.rounds):
        """Each round fills in {round}, so that it can ask for new work."""
        with bench.attempt(row):
            times = []
            for turn in range(rounds):
                command = [*PINNED, sys.executable, *(str(word).format(round=turn) for word in arguments)]
                times.append(seconds_of(partial(subprocess.run, command, check=True, capture_output=True)))
            bench.record(row, "s", {US: times})

    cli = ("-m", "narrowcast")
    record("`narrowcast --help`", *cli, "--help")
    record("`from narrowcast_client import Client`", "-c", "from narrowcast_client import Client")
    for size, work, rounds in (
        ("4x4 MatMul", workloads.matmul(), bench.rounds),
        (bench.models[0], workloads.real(bench.models[0]), 1),
    ):
        output = WORK / "converted.onnx"
        converting = ("convert", work.path, output, "--precision", "bf16")
        record(f"`narrowcast convert`, {size} to bf16", *cli, *converting, rounds=rounds)
        output.unlink(missing_ok=True)
        with Narrowcast.empty() as server:
            to = ("--server", server.addresses["grpc"])
            # Another tolerance is another recipe, so the server cannot reuse an earlier round's work.
            uploading = ("upload", work.name, work.path, "--tolerance", "0.01{round}")
            record(f"`narrowcast upload`, {size} at fp32", *cli, *uploading, *to, rounds=rounds)
            record(f"`narrowcast report`, {size}", *cli, "report", work.name, *to)
