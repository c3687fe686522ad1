import json
import logging
import re
import subprocess
import sys

from kvmesh.cluster.logs import Seldom, TextFormatter

PROGRAM = """
import logging
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.logs import configure_logging, current_request

for _ in range(2):
    configure_logging(ServeConfig(log_format="json", log_level="warning"))
log = logging.getLogger("kvmesh.router.fleet")
current_request.set("abc")
log.info("too quiet")
log.warning("a %s", "line", extra={"group": "g1"}, exc_info=ValueError("why"))
"""


def test_json_logs_are_one_object_a_line_with_the_requests_id():
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True
    )
    entry = json.loads(run.stderr)
    assert entry.pop("time")
    assert entry == {
        "level": "warning",
        "logger": "kvmesh.router.fleet",
        "message": "a line",
        "request_id": "abc",
        "group": "g1",
        "exception": "ValueError: why",
    }


def test_a_clients_text_cannot_forge_a_line():
    record = logging.LogRecord(
        "kvmesh.router", logging.INFO, "", 0, "GET %s", ("/\nERROR \x1b[2J",), None
    )
    line = TextFormatter().format(record)
    assert re.fullmatch(r"[\d-]{10} [\d:]{8} INFO kvmesh.router GET /\\nERROR \\x1b\[2J", line)


def test_a_lasting_fault_is_told_once_in_ten_minutes(monkeypatch, caplog):
    seldom = Seldom(logging.getLogger("test"))
    for now in (0, 1, 599, 601, 602):
        monkeypatch.setattr("kvmesh.cluster.logs.monotonic", lambda now=now: now)
        seldom.warning("full at %d", now)
    seldom.warning("another")
    assert caplog.messages == ["full at 0", "full at 601", "another"]


def test_a_log_file_on_a_full_disk_is_told_of_once_and_the_lines_go_on(tmp_path):
    program = f"""
import logging, pathlib, resource, signal
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.logs import configure_logging

configure_logging(ServeConfig(), pathlib.Path({str(tmp_path / "log")!r}))
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
for _ in range(5):
    logging.getLogger("kvmesh").info("a line")
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert (said.count("a line"), said.count("cannot be written"), said.count("\n")) == (5, 1, 6)
