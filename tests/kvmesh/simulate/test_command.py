"""`kvmesh simulate` as a user runs it."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def simulate(tmp_path):
    lines = [
        {"timestamp": 500 * n, "input_length": 4096, "output_length": 9, "hash_ids": [n % 5] * 8}
        for n in range(40)
    ]

    def simulate(*flags, requests=40):
        path = tmp_path / "trace.jsonl"
        path.write_text("\n".join(map(json.dumps, lines[:requests])))
        command = [sys.executable, "-m", "kvmesh", "simulate", "--trace", path, *flags]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return simulate


def test_it_compares_all_policies(simulate):
    flags = "--compare --json --replicas 2 --kv-cache-tokens 16000 --first-token-ms 200"
    report = json.loads(simulate(*flags.split()).stdout)
    rows = {row["policy"]: row for row in report["policies"]}
    assert len(rows) == 6
    assert rows["kvmesh"]["capacity"] > 0
    assert rows["kvmesh"]["hit_rate"] > rows["round-robin"]["hit_rate"]
    assert "match_ratio" in rows["prefix-threshold"]["settings"]
    assert len(report["ablations"]) == 3
    assert report["single_lru_hit_rate"] == 35 / 40


def test_it_prints_a_table_for_one_speed(simulate):
    (row,) = (line for line in simulate("--speed", "2").stdout.splitlines() if "kvmesh" in line)
    assert row.split()[:3] == ["kvmesh", "100.0%", "87.5%"]


def test_a_trace_that_cannot_load_the_cluster_is_said_to_be_too_small(simulate):
    assert "too small" in simulate(requests=3).stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give --speed"),
        (["--trace-block-size", "64"], "line 1"),
        (["--prefill-rate", "0"], "above 0"),
    ],
)
def test_bad_input_is_named(simulate, flags, cause):
    result = simulate(*flags, requests=1)
    assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr
