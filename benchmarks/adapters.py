"""What adapters cost: users on adapters beside users on the base, and many adapters in few slots.

    python -m benchmarks.adapters [--model NAME] [--rounds 5]

The adapters have rank 16 on all seven projections, and PEFT saves the first. The peer is PEFT's own
mixed batch. No drafts are made, and every prompt is new.
"""

import argparse
import asyncio
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import httpx
import torch
from safetensors.torch import load_file, save_file

import kvmesh
from benchmarks.plain import NO_DRAFTS
from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.checkpoint import fetch_metadata, fetch_weights
from tests.support.adapters import peft_adapter
from tests.support.gateway import scrape

USERS, SLOTS, MANY = 16, 8, 100
PROMPT, OUTPUT = 128, 128
RANDOM = random.Random(0)


def write_adapters(base: Path, parent: Path) -> dict[str, str]:
    first = peft_adapter(base, strength=0.02, r=16, lora_alpha=32, target_modules="all-linear")
    tensors = load_file(first / "adapter_model.safetensors")
    for number in range(MANY):
        folder = shutil.copytree(first, parent / str(number))
        changed = {name: each.roll(number, 1).bfloat16() for name, each in tensors.items()}
        save_file(changed, folder / "adapter_model.safetensors")
    return {f"a{number}": str(parent / str(number)) for number in range(MANY)}


async def run(url: str, names: list[str], users: int, output: int) -> tuple[float, list[float]]:
    """A request for each name: output tokens a second, and each request's seconds."""
    left, seconds = iter(names), []

    async def user(session: aiohttp.ClientSession) -> None:
        for name in left:
            body = {"model": name, "prompt": RANDOM.choices(range(100, 40_000), k=PROMPT)}
            body |= {"max_tokens": output, "temperature": 0, "ignore_eos": True}
            began = time.perf_counter()
            async with session.post("/v1/completions", json=body) as response:
                reply = await response.json()
            if reply.get("usage", {}).get("completion_tokens") != output:
                raise RuntimeError(f"a request for {name} failed: {reply}")
            seconds.append(time.perf_counter() - began)

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=3600)) as session:
        began = time.perf_counter()
        await asyncio.gather(*(user(session) for _ in range(users)))
        return len(names) * output / (time.perf_counter() - began), seconds


def compare(url: str, rounds: int) -> None:
    mixed = [f"a{n % SLOTS}" for n in range(USERS)]
    loads = {
        f"{USERS} users, the base": ["base"] * USERS,
        f"{USERS} users, {SLOTS} adapters": mixed,
        "1 user, the base": ["base"],
        "1 user, an adapter": ["a0"],
    }
    asyncio.run(run(url, mixed[:SLOTS], SLOTS, 2))
    rates: dict[str, list[float]] = {name: [] for name in loads}
    for _ in range(rounds):
        for name, names in loads.items():
            rates[name].append(asyncio.run(run(url, names, len(names), OUTPUT))[0])
    medians = [statistics.median(each) for each in rates.values()]
    for place, (name, each) in enumerate(rates.items()):
        share = medians[place] / medians[place & ~1]
        print(
            f"{name}: {medians[place]:.0f} tokens/s ({min(each):.0f}-{max(each):.0f}), {share:.0%}"
        )


def churn(url: str) -> None:
    """Half of the requests are for four popular adapters, and each of the others gets one."""
    names = [f"a{n}" for n in range(4, MANY)] + [f"a{n % 4}" for n in range(MANY - 4)]
    RANDOM.shuffle(names)
    before = scrape(url).total("kvmesh_adapter_loads_total")
    rate, seconds = asyncio.run(run(url, names, USERS, 32))
    loads = scrape(url).total("kvmesh_adapter_loads_total") - before
    (group,) = httpx.get(f"{url}/admin/cluster").json()["groups"]
    print(
        f"{MANY} adapters in {SLOTS} slots: {len(seconds)} requests done, {rate:.0f} tokens/s; "
        f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s; "
        f"{loads:.0f} loads of {group['adapters']['load_seconds']:.2f} s"
    )
    rate, seconds = asyncio.run(run(url, ["base"] * len(names), USERS, 32))
    print(f"the same on the base: {rate:.0f} tokens/s; longest {max(seconds):.1f} s")


def peer(base: Path, adapters: dict[str, str]) -> None:
    import peft
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, adapters["a0"], "a0")
    for number in range(1, SLOTS):
        model.load_adapter(adapters[f"a{number}"], f"a{number}")
    ids, rates = torch.randint(100, 40_000, (USERS, PROMPT)), []
    for names in (["__base__"] * USERS, [f"a{n % SLOTS}" for n in range(USERS)]):
        lengths, began = {"min_new_tokens": OUTPUT, "max_new_tokens": OUTPUT}, time.perf_counter()
        model.eval().generate(
            ids, attention_mask=torch.ones_like(ids), adapter_names=names, **lengths
        )
        rates.append(USERS * OUTPUT / (time.perf_counter() - began))
    print(f"PEFT in float32: the base {rates[0]:.0f} tokens/s, {SLOTS} adapters {rates[1]:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only-compare", action="store_true")
    options = parser.parse_args()
    config = ServeConfig(model=options.model)
    fetch_weights(config, base := fetch_metadata(config), print)
    with tempfile.TemporaryDirectory() as parent:
        adapters = write_adapters(base, Path(parent))
        settings = {"served_model_name": "base", "lora_modules": adapters, "max_loras": SLOTS}
        # Sixteen cold prompts at once take this CPU longer than the default target allows.
        settings |= {"speculative_config": NO_DRAFTS, "first_token_ms": 30_000}
        with kvmesh.local_cluster(base, **settings) as cluster:
            compare(cluster.url, options.rounds)
            if not options.only_compare:
                churn(cluster.url)
        if not options.only_compare:
            peer(base, adapters)


if __name__ == "__main__":
    main()
