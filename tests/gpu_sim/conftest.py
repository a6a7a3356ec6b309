import gc
import os
from collections import Counter
from contextlib import contextmanager

import pytest

from tests.gpu_sim.ledger import Ledger, all_faults

_ON_STAND_IN = "GPU_SIM_LEDGERS" in os.environ
if not _ON_STAND_IN:  # these tests are for `make gpu-sim` alone
    collect_ignore_glob = ["*"]


def pytest_collection_finish():
    if _ON_STAND_IN:
        gc.freeze()  # so that the collection after each test does not walk every module


@pytest.fixture
def gpu():
    """This process's ledger. A limit or a sticky error ends with the test."""
    ledger = Ledger()
    yield ledger
    ledger.mend_gpus()
    ledger.limit_memory(None)


@pytest.fixture(scope="session")
def _explained_faults():
    """Those that a test expected or failed for. It lasts, so a fault between two tests is not missed."""
    return Counter()


@pytest.fixture(autouse=True)
def _no_faults(_explained_faults):
    """Fails a test that leaves a fault, in this process or in any that it started."""
    yield
    gc.collect()  # freeing can be a fault too
    unexplained = all_faults() - _explained_faults
    _explained_faults.update(unexplained)
    if unexplained:
        pytest.fail(f"faults on the GPU: {dict(unexplained)}", pytrace=False)


@pytest.fixture
def expect_fault(_explained_faults):
    """`with expect_fault(words):` needs a fault with those words, and excuses all that have them."""

    @contextmanager
    def expect(words):
        before = all_faults()
        yield
        new = all_faults() - before
        matching = {fault: number for fault, number in new.items() if words in fault}
        assert matching, f"no fault says {words!r}: {dict(new)}"
        _explained_faults.update(matching)

    return expect


@pytest.fixture
def any_results(monkeypatch):
    """Results of the right shape pass narrowcast's comparisons, here and in the servers that start later."""
    monkeypatch.setenv("GPU_SIM_ANY_RESULTS", "1")
