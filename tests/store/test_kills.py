"""A process is killed before each of its writes in turn, and the store must be whole every time."""

import itertools
import os
import signal
import subprocess
import sys

from narrowcast.registry.store import Store, leases, source_id
from tests.programs import wait_until
from tests.store.contents import digests, keys, manifest_of, model_bytes, put, read, upload

DISK_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir"}
SHORT_TERM = 4.0  # a pause of a third of this costs a live holder its lease


def rollout(location):
    """Uploads and converts version 2, and then deletes version 1."""
    store = Store(location)
    with store.workspace() as workspace:
        model = put(workspace, {"model.onnx": b"2", "data/weights": b"weights"})
        store.put_derived(source_id(model, None), "bf16", b"", [put(workspace, b"variant")])
        store.add_version("a", manifest_of(model))
    store.delete("a", 1)


def kill_at_every_step(folder):
    """Runs in a process of its own: it has no threads and so can fork, which saves starting Python anew."""
    for step in itertools.count():
        location = f"{folder}/{step}"
        upload(Store(location), "a", b"1")
        if (child := os.fork()) == 0:
            left = itertools.count(step, -1)
            sys.addaudithook(
                lambda event, _, left=left: (
                    event in DISK_CHANGES and next(left) == 0 and signal.raise_signal(signal.SIGKILL)
                )
            )
            rollout(location)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != -signal.SIGKILL:
            sys.exit(code)


def start(code, *arguments):
    command = [sys.executable, "-c", f"from tests.store.test_kills import *; {code}", *map(str, arguments)]
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    return subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stdin=subprocess.PIPE)


def test_a_kill_at_any_step_leaves_listed_versions_whole_and_no_garbage(tmp_path):
    with start("kill_at_every_step(sys.argv[1])", tmp_path) as process:
        assert process.wait() == 0
    outcomes = set()
    for folder in tmp_path.iterdir():
        store = Store(str(folder))
        versions = store.routing("a").versions
        outcomes.add(versions)
        assert [model_bytes(store, "a", version) for version in versions] == [b"%d" % v for v in versions]
        models = [store.manifest("a", version).model for version in versions]
        if 2 in versions:
            assert read(store, models[-1])["data/weights"] == b"weights"
        assert len(digests(store)) == len(versions) + (2 in versions), folder
        assert keys(store, "holds") == keys(store, "scratch") == set(), folder
        assert upload(store, "a", b"next") > max(versions)
    assert outcomes == {(1,), (1, 2), (2,)}


def hold_until_killed(location):
    leases.TERM = SHORT_TERM
    store = Store(location)
    with store.workspace() as workspace, store.claim("variant"):
        put(workspace, b"half an upload")
        print(workspace.path, flush=True)
        sys.stdin.read()


def test_a_workspace_and_a_claim_die_with_their_process(connect, location, store, monkeypatch):
    with start("hold_until_killed(sys.argv[1])", location) as process:
        scratch = process.stdout.readline().decode().strip()
        store.collect()
        assert len(digests(store)) == 1
        assert os.path.exists(scratch)
        process.kill()
    monkeypatch.setattr(leases, "TERM", SHORT_TERM)
    with store.claim("variant"):
        wait_until(lambda: not digests(connect(location)))
    assert not os.path.exists(scratch)
