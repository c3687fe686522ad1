"""Prometheus's own tool runs the alert rules on made-up series."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ALERTS = Path(__file__).parents[3] / "deploy" / "alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
ALL = {'kvmesh_tenant_requests_total{outcome="served",%s}': "0+100x40"}
QUEUE = 'kvmesh_request_queue_time_seconds_bucket{le="%s",%%s}'
# A series, its values each minute when all is well and when it is not, and the series beside it.
CASES = {
    "KvmeshDown": ("up{%s}", "1 0 1x38", "0x40", {}),
    "KvmeshNoGroup": ("kvmesh_requests_awaiting_group{%s}", "0x25 3x4 0x10", "3x40", {}),
    "KvmeshModelFailed": ("kvmesh_model_failed{%s}", "0x40", "1x40", {}),
    "KvmeshErrors": ('kvmesh_tenant_requests_total{outcome="failed",%s}', "0+1x40", "0+2x40", ALL),
    "KvmeshOverloaded": (
        'kvmesh_tenant_requests_total{outcome="overloaded",%s}',
        "0+5x40",
        "0+6x40",
        ALL | {'kvmesh_tenant_requests_total{outcome="limited",%s}': "0+10x40"},
    ),
    "KvmeshLongQueue": (
        QUEUE % 10,
        "0+95x40",
        "0+80x40",
        {QUEUE % 20: "0+100x40", QUEUE % "+Inf": "0+100x40"},
    ),
    "KvmeshGroupsLost": ('kvmesh_failovers_total{cause="lost",%s}', "0x24 9x15", "0+1x40", {}),
    "KvmeshHeadAway": ("kvmesh_directory_up{%s}", "1x27 0x2 1x10", "0x40", {}),
    "KvmeshTenantsFileBroken": ("kvmesh_tenants_broken{%s}", "0x40", "1x40", {}),
}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool on PATH")
@pytest.mark.parametrize("alert", RULES)
def test_an_alert_fires_on_its_trouble_and_not_short_of_it(alert, tmp_path):
    series, well, troubled, beside = CASES[alert]
    alerts = f'ALERTS{{alertname="{alert}",alertstate="firing"}}'
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": name % 'job="kvmesh",model="m"', "values": each}
                for name, each in (beside | {series: values}).items()
            ],
            "promql_expr_test": [
                {
                    "expr": f"count({alerts}) or vector(0)",
                    "eval_time": "30m",
                    "exp_samples": [{"labels": "{}", "value": firing}],
                }
            ],
        }
        for firing, values in enumerate((well, troubled))
    ]
    (file := tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(ALERTS)], "tests": tests})
    )
    run = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
