"""Runs in the peer's own environment, with OpenVINO GenAI in process.

Arguments: the GGUF file, the thread count, the precision of arithmetic, that of the cache, and
"lookup" for prompt lookup. Each line of input is ["generate", prompts, output length], and may end
with more options of its GenerationConfig. Each line of output is [seconds, outputs].
"""

import json
import os
import sys
import time

import numpy as np
import openvino
import openvino_genai


def main(weights: str, threads: str, precision: str, cache_precision: str, mode: str = "") -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the library prints its progress to stdout
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = 512
    scheduler.cache_size = 4  # GB; left at 0 it would grow, and copy itself, while being timed
    properties = {
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": cache_precision,
        "INFERENCE_NUM_THREADS": int(threads),
    }
    if mode == "lookup":
        properties["prompt_lookup"] = True
    pipeline = openvino_genai.ContinuousBatchingPipeline(weights, scheduler, "CPU", properties)
    for line in sys.stdin:
        _, prompts, output, *more = json.loads(line)
        options = more[0] if more else {"ignore_eos": True}
        greedy = openvino_genai.GenerationConfig(max_new_tokens=output, **options)
        inputs = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
        start = time.perf_counter()
        results = pipeline.generate(inputs, [greedy] * len(inputs))
        seconds = time.perf_counter() - start
        print(json.dumps([seconds, [r.m_generation_ids[0] for r in results]]), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
