"""Real file systems that are full or read-only, mounted for the test's processes alone."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import tokens
from tests.support.isolation import isolated
from tests.support.server import running_server, wait_until

pytestmark = pytest.mark.slow

STORED = tokens(1, 100)


def fill(folder):
    with contextlib.suppress(OSError), open(f"{folder}/filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


def scenario(model, disk):
    mount("-t", "tmpfs", "-o", "size=1g", "none", "/dev/shm")
    mount("-t", "tmpfs", "-o", "size=16m", "none", disk)
    flags = f"{model} -tp 2 --block-size 16 --kv-cache-tokens 4096 --disk-cache {disk}/cache"
    seeds = itertools.count(10)
    with running_server(*flags.split()) as server:

        def replace_the_group():
            (group,) = server.groups()
            os.kill(group["pid"], signal.SIGKILL)
            server.wait_for_groups(1, without=[group["id"]])

        def warnings():
            return [line for line in server.output().splitlines() if "disk cache" in line]

        def serve_without_saving(cause):
            for seed in itertools.islice(seeds, 20):
                assert server.complete(tokens(seed, 100)).completion_tokens == 8
            wait_until(lambda: sum(cause in line for line in warnings()) == 2, 30)

        text = server.complete(STORED).text
        server.hold(0)
        server.hold(1)
        fill("/dev/shm")
        fill(disk)
        serve_without_saving("is full")
        os.unlink(f"{disk}/filler")
        # It fails while a file is open for writing, and the ranks now write what they had missed.
        wait_until(lambda: subprocess.run(["mount", "-o", "remount,ro", disk]).returncode == 0, 60)
        replace_the_group()
        again = server.complete(STORED)
        assert (again.text, again.cached_tokens) == (text, len(STORED))
        serve_without_saving("Read-only file system")
        assert len(warnings()) == 4, warnings()  # once for each rank and cause
    with running_server(*flags.split()) as server:
        assert server.complete(STORED).cached_tokens == len(STORED)


def test_full_and_read_only_file_systems_cost_only_new_blocks_on_disk(tmp_path):
    program = sys.executable, "-m", "tests.e2e.test_full_disks", tiny_checkpoint(), tmp_path
    done = subprocess.run(
        isolated("unshare", "-m", *program),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    scenario(*sys.argv[1:])
