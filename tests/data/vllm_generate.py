"""python vllm_generate.py eager|compiled FILE: writes each greedy step's likeliest tokens, as JSON."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

PROMPTS = [
    "The capital of France is",
    "1, 2, 3, 4, 5, 6,",
    # Longer than a step's budget and than a page, so its prefill is cut up and runs beside decodes.
    "Alice has a red ball. Bob has a green kite. Carol has a blue boat. Dave has a yellow drum. "
    "Erin has a purple hat. Frank has a white horse. Again: Alice has a red ball. Bob has a",
]

if __name__ == "__main__":
    mode, file = sys.argv[1:]
    llm = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        dtype="bfloat16",
        enforce_eager=mode == "eager",
        block_size=32,
        max_model_len=128,
        max_num_batched_tokens=32,
        max_num_seqs=4,
        kv_cache_memory_bytes=1 << 26,
    )
    results = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=12, logprobs=5, ignore_eos=True))
    answers = [
        {
            "tokens": list(answer.token_ids),
            "logprobs": [{token: each.logprob for token, each in step.items()} for step in answer.logprobs],
        }
        for answer in (result.outputs[0] for result in results)
    ]
    Path(file).write_text(json.dumps(answers))
