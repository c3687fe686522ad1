"""`kvmesh simulate` as a user runs it."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from kvmesh.cli.commands import build_cli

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
    assert all("fair_capacity" in row for row in (*rows.values(), *report["ablations"]))
    assert rows["kvmesh"]["hit_rate"] > rows["round-robin"]["hit_rate"]
    assert "match_ratio" in rows["prefix-threshold"]["settings"]
    assert len(report["ablations"]) == 5
    assert report["single_lru_hit_rate"] == 35 / 40


def test_it_prints_a_table_for_one_speed(simulate):
    (row,) = (line for line in simulate("--speed", "2").stdout.splitlines() if "kvmesh" in line)
    assert row.split()[:4] == ["kvmesh", "100.0%", "0", "87.5%"]


def test_a_trace_that_cannot_load_the_cluster_gives_no_capacity(simulate):
    table = simulate().stdout
    assert "The trace is too short" in " ".join(table.split()) and "×" not in table
    (row,) = json.loads(simulate("--json").stdout)["policies"]
    assert (row["capacity"], row["trace_too_short"]) == (None, True)


def answer(tmp_path, lines, flags):
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = CliRunner().invoke(build_cli(), ["simulate", "--trace", str(path), *flags.split()])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in flags else " ".join(result.stdout.split())


def documents(count, requests, gap_ms):
    """Each takes 0.2 s to compute, and they are asked for in turn."""
    lengths = {"input_length": 7168, "output_length": 1}
    return [
        {"timestamp": gap_ms * n, **lengths, "hash_ids": [n % count] * 14} for n in range(requests)
    ]


def test_each_capacity_is_the_fastest_speed_that_meets_its_targets(tmp_path):
    lines, flags = documents(100, 100, 1000), "--json --replicas 1 --routing-policy round-robin"

    def row(more=""):
        return answer(tmp_path, lines, f"{flags} {more}")["policies"][0]

    found = row()
    assert 4.6 < found["fair_capacity"] < found["capacity"] < 5.5
    assert found["attainment"] >= 0.9 > row(f"--speed {1.021 * found['capacity']}")["attainment"]
    faster = row(f"--speed {1.021 * found['fair_capacity']}")
    assert found["fair"]["fair_attainment"] >= 0.99 > faster["fair_attainment"]
    hopeless = row("--first-token-ms 100 --prompt-token-ms 0.001")
    assert (hopeless["fair_capacity"], hopeless["capacity"], hopeless["hit_rate"]) == (0, 0, None)


def test_it_finds_the_fewest_groups_and_the_least_host_cache(tmp_path):
    """One group does if it keeps all 10 documents, and otherwise it takes two."""
    lines, flags = documents(10, 150, 140), "--size --kv-cache-tokens 24000 --host-cache-tokens"
    report = answer(tmp_path, lines, f"{flags} 100000 --json --plot {tmp_path / 'sizes.svg'}")
    assert (report["size"]["replicas"], report["size"]["host_cache_tokens"]) == (1, 50_000)
    failed = [(t["replicas"], t["host_cache_tokens"]) for t in report["tried"] if not t["passed"]]
    assert (1, 25_000) in failed
    assert "50,000 on the host" in (tmp_path / "sizes.svg").read_text()
    assert "Groups: 2, each with 24,000 tokens" in answer(tmp_path, lines, f"{flags} 0")
    assert "Not even 256" in answer(tmp_path, lines[:2], "--size --kv-cache-tokens 4096")


@pytest.mark.parametrize(("prompt", "output"), [(6144, 20), (2048, 150)])
@pytest.mark.halved
def test_a_capacity_that_is_given_is_near_that_of_a_long_trace(tmp_path, prompt, output):
    def capacity(requests):
        lengths = {"input_length": prompt, "output_length": output}
        lines = [
            {"timestamp": 200 * n, **lengths, "hash_ids": [n] * (prompt // 512)}
            for n in range(requests)
        ]
        return answer(tmp_path, lines, "--replicas 1 --json --routing-policy lmetric")["policies"][
            0
        ]["capacity"]

    *shorter, lasting = (capacity(requests) for requests in (10, 30, 100, 300, 600, 1500))
    assert shorter[0] is None and shorter[-1] is not None
    assert all(found is None or found < 1.25 * lasting for found in shorter)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give --speed"),
        (["--trace-block-size", "64"], "line 1"),
        (["--prefill-rate", "0"], "above 0"),
        (["--size", "--compare"], "excludes --compare"),
        (["--size", "--plot", "plot.txt"], "ends in .png"),
    ],
)
def test_bad_input_is_named(simulate, flags, cause):
    result = simulate(*flags, requests=1)
    assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr
