"""Questions about documents in a Ray Dataset, answered through the handle of `serve.run`.

    pip install "ray[data]"
    python examples/ray_data.py

It uses the Ray cluster at RAY_ADDRESS, or starts one.
"""

import argparse
import asyncio

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

import kvmesh

DOCUMENTS = [
    "The lighthouse on Skerry Point was built in 1874. It is 31 metres high, and painted red.",
    "The bridge at Alder Ford was built in 1921. It is 12 metres high, and painted green.",
]
QUESTIONS = ["When was it built?", "How high is it?", "What colour is it?"]


class Answer:
    def __init__(self, server: DeploymentHandle) -> None:
        self.server = server

    async def __call__(self, batch: dict) -> dict:
        """A batch's requests all run at once, and those about one document share its tokens."""
        replies = await asyncio.gather(*map(self.ask, batch["document"], batch["question"]))
        return batch | {
            "answer": [reply.choices[0].message.content for reply in replies],
            "reused": [reply.usage.prompt_tokens_details.cached_tokens for reply in replies],
        }

    async def ask(self, document: str, question: str) -> kvmesh.ChatCompletion:
        request = kvmesh.ChatRequest(
            messages=[{"role": "user", "content": f"{document}\n\n{question}"}],
            max_tokens=24,
            temperature=0,
            priority=1000,  # behind any interactive requests
        )
        return await self.server.chat.remote(request)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()

    serve.start(http_options={"host": "127.0.0.1", "port": options.port})
    server = serve.run(kvmesh.build_app({"model": options.model}), name="kvmesh")
    rows = [{"document": d, "question": q} for d in DOCUMENTS for q in QUESTIONS]
    dataset = ray.data.from_items(rows, override_num_blocks=len(DOCUMENTS))
    answered = dataset.map_batches(
        Answer,
        fn_constructor_args=[server],
        compute=ray.data.ActorPoolStrategy(size=1),
        num_cpus=0,  # it only waits
    )
    for row in answered.iter_rows():
        print(f"{row['question']} {row['answer']!r} ({row['reused']} tokens reused)")
    serve.delete("kvmesh")


if __name__ == "__main__":
    main()
