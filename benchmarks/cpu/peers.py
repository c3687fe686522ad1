"""Installs OpenVINO GenAI and llama.cpp, each in an environment of its own, and drives them."""

import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cpu.loads import Prompts
from kvmesh.worker.serve.cores import usable_cores

Setting = tuple[str, ...]  # arguments of the peer's script
# Of the weights, in kvmesh's words.
WIDTHS = ("bfloat16", "int8", "int4")


class PeerFailed(Exception):
    pass


@dataclass(frozen=True)
class Peer:
    name: str
    script: str
    pip: tuple[tuple[str, ...], ...]  # the commands that install it
    settings: Callable[[str], list[Setting]]  # those worth trying here, for a width

    def install(self, home: Path) -> Path:
        """The Python of its environment, which is made under `home` the first time."""
        folder = home / self.name
        python, done = folder / "bin" / "python", folder / "installed"
        if not done.exists():
            print(f"Installing {self.name} into {folder}", flush=True)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            native = os.environ | {"CMAKE_ARGS": "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"}
            for action in self.pip:
                subprocess.run([python, "-m", "pip", "--quiet", *action], check=True, env=native)
            done.touch()
        return python

    @contextmanager
    def running(self, home: Path, weights: Path, setting: Setting) -> Iterator["PeerProcess"]:
        script = Path(__file__).with_name(self.script)
        parts = self.install(home), "-I", script, weights, usable_cores(), *setting
        pipe = subprocess.PIPE
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(
                list(map(str, parts)), stdin=pipe, stdout=pipe, stderr=log, text=True
            ) as process,
        ):

            def ask(request: list[Any], patience: float | None) -> Any:
                assert process.stdin and process.stdout
                if process.poll() is None:
                    print(json.dumps(request), file=process.stdin, flush=True)
                if not select.select([process.stdout], [], [], patience)[0]:
                    raise TimeoutError
                if not (reply := process.stdout.readline()):
                    log.seek(0)
                    raise PeerFailed(
                        f"{self.name} ended with {process.wait()}: {log.read()[-1000:]}"
                    )
                return json.loads(reply)

            try:
                yield PeerProcess(ask)
            finally:
                process.terminate()


@dataclass(frozen=True)
class PeerProcess:
    ask: Callable[[list[Any], float | None], Any]

    def generate(self, prompts: Prompts, output: int, patience: float | None) -> float:
        """For all prompts at once: the seconds that it took. After a TimeoutError, stop it."""
        seconds, outputs = self.ask(["generate", prompts, output], patience)
        if len(outputs) != len(prompts) or any(len(tokens) != output for tokens in outputs):
            raise PeerFailed(f"it did not give every user {output} tokens")
        return seconds

    def logprobs(self, text: list[int]) -> list[float]:
        """Of each token but the first. Only llama.cpp's script answers this."""
        return self.ask(["score", text], None)


def _openvino_settings(width: str) -> list[Setting]:
    """The types of its arithmetic and of its cache, which has 8 bits only with narrow weights."""
    narrow = "_bf16" in Path("/proc/cpuinfo").read_text()
    arithmetic, cache = ("bf16", "bf16") if narrow else ("f32", "f16")
    others = [("f32", "f32")] if width == "bfloat16" else [(arithmetic, "u8")]
    return [(arithmetic, cache), *others]


OPENVINO = Peer(
    "OpenVINO",
    "openvino_process.py",
    # The telemetry package goes before anything imports it.
    (("install", "openvino-genai==2026.4.*"), ("uninstall", "--yes", "openvino-telemetry")),
    _openvino_settings,
)
LLAMA_CPP = Peer(
    "llama.cpp",
    "llama_process.py",
    # It is compiled for this CPU, so no build from elsewhere will do.
    (("install", "--no-cache-dir", "--no-binary=llama-cpp-python", "llama-cpp-python==0.3.38"),),
    lambda width: [("flash", "separate"), ("no-flash", "separate"), ("flash", "unified")],
)
