"""Runs one stage, and records each finding as it comes, so that a timeout loses only the rest.

python -m benchmarks.gpu.stage MODULE.FUNCTION FOLDER [rehearse]
"""

import importlib
import json
import sys
from pathlib import Path

from benchmarks.gpu.plan import Plan


def main() -> None:
    stage, folder, *rehearse = sys.argv[1:]
    plan = Plan.rehearsal(Path(folder)) if rehearse else Plan(Path(folder))
    module, function = stage.split(".")
    findings = getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)(plan)
    for finding in findings:
        with (plan.folder / f"{stage}.jsonl").open("a") as file:
            print(json.dumps(finding), file=file)


if __name__ == "__main__":
    main()
