"""A small GRPO loop: kvmesh samples, and a torch trainer in a Ray actor sends it new weights.

    pip install transformers
    python examples/grpo.py [--steps 6] [--tensor-parallel-size 2]

The model learns to answer in numbers. It uses the Ray cluster at RAY_ADDRESS, or starts one.
"""

import argparse
import asyncio
import statistics
import time

import ray
import torch
from ray import serve
from transformers import AutoModelForCausalLM

import kvmesh

QUESTIONS = ["How many legs has a spider?", "When was Rome founded?"]
SAMPLES, TOKENS, TEMPERATURE = 8, 8, 1.2


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(1, len(text))


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, model: str, url: str, learning_rate: float) -> None:
        torch.set_num_threads(2)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.optimizer = torch.optim.Adam(self.model.parameters(), learning_rate, fused=True)
        self.sender = kvmesh.WeightSender(url, "trainer-key", host=ray.util.get_node_ip_address())

    def logprobs(self, prompt: list[int], replies: list[list[int]]) -> torch.Tensor:
        """Of the distribution that the server samples. All replies are equally long."""
        ids = torch.tensor([prompt + reply for reply in replies])
        logits = self.model(ids[:, :-1], logits_to_keep=TOKENS, use_cache=False).logits
        return (logits / TEMPERATURE).log_softmax(-1).gather(2, ids[:, -TOKENS:, None])[..., 0]

    def learn(self, groups: list[kvmesh.ChatCompletion]) -> float:
        """One step. Returns how far the server's logprobs were from this model's own."""
        gap = 0.0
        for group in groups:
            rewards = torch.tensor([reward(each.message.content) for each in group.choices])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            served = torch.tensor([[t.logprob for t in c.logprobs.content] for c in group.choices])
            own = self.logprobs(group.prompt_token_ids, [each.token_ids for each in group.choices])
            gap = max(gap, (own - served).abs().max().item())
            (-((own - served).exp() * advantages[:, None]).mean()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return gap

    def publish(self) -> str:
        return self.sender.send(self.model.named_parameters())


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()

    settings = {
        "model": options.model,
        "dtype": "float32",
        "tensor_parallel_size": options.tensor_parallel_size,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "kv_cache_tokens": 4096,
        "admin_key": "trainer-key",
    }
    serve.start(http_options={"host": "127.0.0.1", "port": options.port})
    began = time.monotonic()
    server = serve.run(kvmesh.build_app(settings), name="kvmesh")
    print(f"started in {time.monotonic() - began:.1f} s")
    trainer = Trainer.remote(options.model, f"127.0.0.1:{options.port}", options.learning_rate)

    version = None
    for step in range(options.steps):
        sampling = {"n": SAMPLES, "max_tokens": TOKENS, "temperature": TEMPERATURE, "seed": step}
        sampling |= {"ignore_eos": True, "logprobs": True, "return_token_ids": True}
        asked = [
            server.chat.remote({"messages": [{"role": "user", "content": each}], **sampling})
            for each in QUESTIONS
        ]
        groups = await asyncio.gather(*asked)
        assert version in (None, *{group.system_fingerprint for group in groups})
        mean = statistics.mean(reward(c.message.content) for g in groups for c in g.choices)
        gap = await trainer.learn.remote(groups)
        began = time.monotonic()
        version = await trainer.publish.remote()
        seconds = time.monotonic() - began
        print(f"step {step}: reward {mean:.3f}, logprobs within {gap:.1e}, update {seconds:.1f} s")
    serve.delete("kvmesh")


if __name__ == "__main__":
    asyncio.run(main())
