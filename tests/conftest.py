import gc
import logging
import os
import signal
from collections import defaultdict
from hashlib import sha256
from pathlib import Path

import pytest
import torch

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.logs import Seldom
from kvmesh.cluster.model_files.checkpoint import fetch_metadata, fetch_weights
from kvmesh.worker.transfer import faults

_START_RAY = ("tests/e2e/", "examples/", "tests/test_examples.py", "tests/release/test_manual.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run, a file's tests share their fixtures, and one Ray runs at a time."""
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group("ray" if file.startswith(_START_RAY) else file))
    _leave_half_to_the_full_run(item for item in items if item.get_closest_marker("halved"))


def _leave_half_to_the_full_run(items):
    """By a hash, since every other case could all have one value of some parameter."""
    cases = defaultdict(list)
    for item in sorted(items, key=lambda item: sha256(item.name.encode()).digest()):
        cases[item.function].append(item)
    for of_one_test in cases.values():
        for item in of_one_test[1::2]:
            item.add_marker(pytest.mark.full)


def pytest_collection_finish():
    """Or each full collection walks torch, transformers and every test."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def one_torch_thread():
    """Its threads spin while they wait for each other, which is slow beside other tests."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def quick_children():
    """The tests start hundreds of processes, which spend most of their time in imports."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "support" / "children"), os.pathsep)
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def default_model():
    """The default model's folder. It is downloaded once, since the tests' servers run offline."""
    config = ServeConfig()
    folder = fetch_metadata(config)
    fetch_weights(config, folder, print)
    return folder


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    """Ranks that are threads share what a process has warned of."""
    monkeypatch.setattr(faults, "log", Seldom(logging.getLogger("kvmesh.cache")))


@pytest.fixture(scope="session", autouse=True)
def interruptible_children():
    """A shell's background job ignores SIGINT, and so would the commands that tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
