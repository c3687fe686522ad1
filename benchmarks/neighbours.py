"""The longest pause of a healthy stream, alone and beside one very large request of each kind.

python -m benchmarks.neighbours
"""

import json
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from tests.support.checkpoints import tiny_checkpoint
from tests.support.server import Client, running_server

ROUNDS = 5
WORDS = range(100, 40_000)


def bodies(chance: random.Random) -> dict[str, tuple[str, object]]:
    prompts = [chance.choices(WORDS, k=64) for _ in range(1024)]
    turns = [{"role": role, "content": "word " * 100} for role in ("user", "assistant")]
    return {
        "nothing": ("completions", {"prompt": [1], "max_tokens": 1}),
        "1,024 prompts": ("completions", {"prompt": prompts, "max_tokens": 1}),
        "2 million ids": ("completions", {"prompt": chance.choices(WORDS, k=2_000_000)}),
        "2 million ids, in 1,000 prompts": ("completions", {"prompt": [[*WORDS[:2049]]] * 1000}),
        "15 MB of text": ("completions", {"prompt": "word " * 3_000_000}),
        "16,000 messages": ("chat/completions", {"messages": turns * 8000}),
    }


def beside(url: str, route: str, body: bytes) -> tuple[float, int]:
    """The stream's longest pause, and the large request's status."""
    arrivals: list[float] = []
    begun, done = threading.Event(), threading.Event()

    def stream() -> None:
        asked = {"prompt": [1], "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with Client(url).http as http:
            while not done.is_set():
                with http.stream("POST", "/v1/completions", json=asked) as response:
                    for _ in response.iter_raw():
                        arrivals.append(time.monotonic())
                        begun.set()
                        if done.is_set():
                            return

    with ThreadPoolExecutor(1) as pool, Client(url).http as http:
        streaming = pool.submit(stream)
        begun.wait()
        status = http.post(f"/v1/{route}", content=body).status_code
        time.sleep(0.3)
        done.set()
        streaming.result()
    return max(later - earlier for earlier, later in pairwise(arrivals)), status


def main() -> None:
    pauses: dict[tuple[str, int], list[float]] = {}
    with running_server(tiny_checkpoint(), "--cpus-per-rank", 1) as server:
        for seed in range(ROUNDS):
            for name, (route, body) in bodies(random.Random(seed)).items():
                pause, status = beside(server.url, route, json.dumps(body).encode())
                pauses.setdefault((name, status), []).append(1000 * pause)
    for (name, status), each in pauses.items():
        print(f"{name} ({status}): {statistics.median(each):.0f} ms, at worst {max(each):.0f} ms")


if __name__ == "__main__":
    main()
