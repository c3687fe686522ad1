"""The rate of a pull between groups of 1 and 2 ranks, on each transport, beside a plain socket.

    python -m benchmarks.pulls [--model MODEL] [--tokens 8000] [--repeats 15]

Every rank is a process, with random weights of the model's shape. A pull's time is that of a whole
request whose prompt is pulled, less that of the same request once it is cached. So it includes the
loan, the gather, the scatter and the sealing. The plain socket moves as many bytes between two
processes on loopback, in one call on each side, from memory in use to memory in use.
"""

import argparse
import multiprocessing
import random
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from statistics import median

import numpy as np
import psutil
from transformers import AutoConfig

from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.protocol.messages import Clear, Cleared, Submit
from tests.support.groups import Client, Group, request, running_group

PLAIN = "plain socket"
_WARM_UPS = 2

Cost = tuple[float, float]  # seconds on the clock, and of CPU in the processes that take part


def cost(action: Callable[[], object], pids: Sequence[int]) -> Cost:
    def cpu() -> float:
        # Linux has a clock of CPU time for each process, under this number.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)

    used, started = cpu(), time.perf_counter()
    action()
    return time.perf_counter() - started, cpu() - used


def _send_on_request(port: int, size: int) -> None:
    data = np.ones(size, np.uint8)
    with socket.create_connection(("127.0.0.1", port)) as sock:
        while sock.recv(1):
            sock.sendall(data.data)


@contextmanager
def plain_socket(size: int) -> Iterator[Callable[[], Cost]]:
    target = np.ones(size, np.uint8)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        context = multiprocessing.get_context("forkserver")
        sender = context.Process(target=_send_on_request, args=(listener.getsockname()[1], size))
        sender.start()
        sock = listener.accept()[0]

    def move() -> None:
        sock.sendall(b".")
        if sock.recv_into(target.data, size, socket.MSG_WAITALL) != size:
            raise ConnectionError("the sender has ended")

    with sock:
        yield lambda: cost(move, [sender.pid, psutil.Process().pid])
    sender.join()


def ask(client: Client, prompt: list[int], pull_from: str | None = None) -> None:
    ((result,),) = client.generate([Submit(request(prompt), pull_from=pull_from)])
    if result.cached_tokens != len(prompt):
        raise RuntimeError(f"only {result.cached_tokens} of {len(prompt)} tokens were found")


def pull(holder: Group, puller: Group, prompt: list[int]) -> tuple[Cost, Cost]:
    """What a request costs with the pull, and without."""
    pids = holder.pids + puller.pids
    with puller.client() as client:
        client.send(Clear(0, None))
        while not isinstance(client.receive(), Cleared):
            pass
        before = puller.load().counters.peer_hit_tokens
        pulled = cost(lambda: ask(client, prompt, holder.info.id), pids)
        cached = cost(lambda: ask(client, prompt), pids)
    if puller.load().counters.peer_hit_tokens - before != len(prompt):
        raise RuntimeError("the prompt did not come from the peer")
    return pulled, cached


def report(size: int, costs: dict[str, list[Cost]]) -> None:
    def figure(values: list[float], form: str) -> str:
        return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    plain = median(seconds for seconds, _ in costs[PLAIN])
    print(f"{size / 1e6:.0f} MB a pull\n")
    print(
        "| | Time, ms | GB/s | Share of the plain socket's rate | CPU, ms |\n|---|---|---|---|---|"
    )
    for name, samples in costs.items():
        seconds, cpu = (median(column) for column in zip(*samples, strict=True))
        times = figure([1e3 * each for each, _ in samples], ".0f")
        rates = f"{size / seconds / 1e9:.1f} | {plain / seconds:.0%}"
        print(f"| {name} | {times} | {rates} | {1e3 * cpu:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    transports = ["tcp", "nixl"] if find_spec("nixl") else ["tcp"]
    prompt = random.Random(0).choices(range(1000, 30_000), k=options.tokens)

    shape = AutoConfig.from_pretrained(options.model)
    values = 2 * shape.num_hidden_layers * shape.num_key_value_heads * shape.head_dim
    size = options.tokens * values * 2  # in bfloat16

    with ExitStack() as stack:
        groups: dict[tuple[str, int], Group] = {}
        for transport in transports:
            for ranks in (1, 2):
                config = ServeConfig(
                    model=options.model,
                    load_format="dummy",
                    dtype="bfloat16",
                    kv_cache_tokens=options.tokens + 256,
                    tensor_parallel_size=ranks,
                    kv_transport=transport,
                )
                name = f"{transport}-{ranks}"
                group = stack.enter_context(running_group(config, name, processes=True))
                group.run(prompt, pull_from=next((g.info.id for g in groups.values()), None))
                groups[transport, ranks] = group
        plain = stack.enter_context(plain_socket(size))

        costs: dict[str, list[Cost]] = defaultdict(list)
        for _ in range(_WARM_UPS + options.repeats):
            costs[PLAIN].append(plain())
            for (transport, ranks), holder in groups.items():
                pulled, cached = pull(holder, groups[transport, 3 - ranks], prompt)
                name = f"`{transport}`, {ranks} to {3 - ranks} ranks"
                costs[name].append((pulled[0] - cached[0], pulled[1] - cached[1]))
    report(size, {name: samples[_WARM_UPS:] for name, samples in costs.items()})


if __name__ == "__main__":
    main()
