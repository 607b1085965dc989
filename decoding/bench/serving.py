"""Times real vLLM with its own sampler and with this one: `python -m decoding.bench.serving`.

Run it in vLLM's environment, with this project installed there. One engine serves both samplers
in turns, because a host's speed drifts by more than they differ.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from decoding.engines.switch import SWITCH

SAMPLERS = "stock", "ours"
_FILTERS = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.2}
CASES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "top-k, top-p": _FILTERS,
    "penalties, log-probs": _FILTERS | _PENALTIES | {"logprobs": 5},
}
PROMPT_LENGTH = 16
# The default model has Qwen3-0.6B's shape and random weights, so that nothing is downloaded.
_SHAPE = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a real model, in place of the random one")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64, 256])
    parser.add_argument("--tokens", type=int, default=96, help="of output, for each request")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--engine", type=json.loads, default={}, help="JSON: arguments of vllm.LLM")
    args = parser.parse_args(argv)
    if args.tokens < 4 or min(args.rounds, *args.batches) < 1:
        parser.error("--tokens must be at least 4, and --rounds and --batches at least 1")
    return args


def start(args: argparse.Namespace, folder: Path) -> Any:
    os.environ[SWITCH] = "1"
    from vllm import LLM

    settings = {
        "model": args.model,
        "skip_tokenizer_init": True,
        "max_model_len": max(512, PROMPT_LENGTH + args.tokens),
        "max_num_seqs": max(args.batches),
        "enable_prefix_caching": False,
        "worker_extension_cls": "decoding.bench.serving_worker.Timing",
    }
    if args.model is None:
        (folder / "config.json").write_text(json.dumps(_SHAPE))
        settings |= {"model": str(folder), "load_format": "dummy"}
    llm = LLM(**settings | args.engine)
    if args.model is None:
        llm.collective_rpc("spread_logits", args=(4.0,))
    return llm


def generate(llm: Any, sampler: str, fields: dict[str, Any], batch: int, tokens: int) -> list[Any]:
    from vllm import SamplingParams

    llm.collective_rpc("time_sampler", args=(sampler,))
    ids = random.Random(0)
    prompts = [{"prompt_token_ids": ids.sample(range(1000), PROMPT_LENGTH)} for _ in range(batch)]
    params = SamplingParams(**fields, max_tokens=tokens, ignore_eos=True, detokenize=False)
    return [out.outputs[0].token_ids for out in llm.generate(prompts, params, use_tqdm=False)]


def check(llm: Any, tokens: int) -> None:
    """One request at a time, as the model's logits depend on the batch."""
    for fields in CASES["greedy"], CASES["greedy"] | _PENALTIES:
        stock, ours = (generate(llm, sampler, fields, 1, tokens) for sampler in SAMPLERS)
        if ours != stock:
            raise SystemExit(f"the samplers disagree on {fields}: {stock} and {ours}")


def one_run(llm: Any, sampler: str, case: str, batch: int, tokens: int) -> dict[str, float]:
    begin = time.perf_counter()
    generate(llm, sampler, CASES[case], batch, tokens)
    whole = time.perf_counter() - begin
    return {"whole": whole, **llm.collective_rpc("sampler_times", args=(batch,))[0]}


def table_row(case: str, batch: int, rounds: list[dict[str, dict[str, float]]]) -> str:
    """Medians over the rounds. A ratio is taken within each round."""

    def speedup(key: str) -> str:
        return f"{statistics.median(r['stock'][key] / r['ours'][key] for r in rounds):.2f}"

    def medians(key: str) -> list[float]:
        return [statistics.median(r[sampler][key] for r in rounds) for sampler in SAMPLERS]

    cells = [
        case,
        str(batch),
        " / ".join(f"{batch / step:.0f}" for step in medians("step")),
        speedup("step"),
        speedup("whole"),
        " / ".join(f"{seconds * 1e6:.0f}" for seconds in medians("call")),
        " / ".join(f"{seconds * 1e6:.0f}" for seconds in medians("admit")),
    ]
    return f"| {' | '.join(cells)} |"


def measure(llm: Any, args: argparse.Namespace) -> None:
    check(llm, args.tokens)
    print("Pairs are vLLM's sampler / this one. The whole run includes prefill and the front end.")
    print(
        "| Requests | B | Decode tokens/s | Speed-up | Of the whole run "
        "| Sampler's host µs a step | Admission, µs a request |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for case in CASES:
        for batch in args.batches:
            for sampler in SAMPLERS:  # whatever compiles on first use
                generate(llm, sampler, CASES[case], batch, min(16, args.tokens))
            rounds = []
            for index in range(args.rounds):
                order = SAMPLERS[::-1] if index % 2 else SAMPLERS
                rounds.append({s: one_run(llm, s, case, batch, args.tokens) for s in order})
            print(table_row(case, batch, rounds), flush=True)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    with tempfile.TemporaryDirectory() as folder:
        measure(start(args, Path(folder)), args)


if __name__ == "__main__":
    main()
