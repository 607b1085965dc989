"""Best-of-n with pruning: a real model's answer branches by `fork`, and the likely branches go on.

Every few tokens, all but the branches with the highest sums of log-probs are dropped, and forks of
those that are left take their slots. The decoder copies a branch on the device, with its history
and its penalties' counts, and the KV cache follows.
"""

import argparse
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from common import add_model_flags, encode, end_ids, load_model
from running_batch import RunningBatch

from decoding import DynamicDecodeLayer, FinishReason, SamplingParams


class Answer(NamedTuple):
    token_ids: list[int]
    log_prob: float

    @property
    def score(self) -> float:
        """Per token, so that a short answer has no advantage."""
        return self.log_prob / len(self.token_ids)


@torch.inference_mode()
def search(
    model: Any,
    vocab_size: int,
    prompt: list[int],
    params: SamplingParams,
    n: int,
    keep: int,
    every: int,
) -> list[Answer]:
    """Run n branches, of which `keep` go on after `every` tokens. Returns answers, best first."""
    decoder, batch = DynamicDecodeLayer(n, vocab_size, device=model.device), RunningBatch(model)
    slots, answers = list(range(n)), list[Answer]()  # row i of the batch is slot i
    decoder.setup([0], params, prompts=[prompt])
    seeds = itertools.count(decoder.seed(0) + 1)
    logits, kept = batch.prefill([prompt]), [0]  # the prompt is read once
    while kept and len(answers) < n:
        forks = dict(zip((slot for slot in slots if slot not in kept), itertools.cycle(kept)))
        decoder.fork(list(forks.values()), list(forks), seeds=[next(seeds) for _ in forks])
        rows = [forks.get(slot, slot) for slot in slots]
        batch.keep(rows)
        logits = logits[rows]

        for _ in range(every):  # a branch that ends meanwhile is frozen, so nothing is read here
            step = decoder.forward(logits, slots)
            logits = batch.decode(step.token_ids)

        step = step.to("cpu")
        sums, reasons = step.cum_log_probs.tolist(), step.finish_reasons.tolist()
        if FinishReason.ERROR in reasons:
            raise ValueError(f"a branch failed: {decoder.error(reasons.index(FinishReason.ERROR))}")
        ended = [slot for slot in slots if reasons[slot]]
        answers += map(Answer, decoder.outputs(ended), (sums[slot] for slot in ended))
        running = [slot for slot in slots if not reasons[slot]]
        kept = sorted(running, key=lambda slot: -sums[slot])[:keep]
    return sorted(answers, key=lambda answer: -answer.score)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--prompt", default="Write one sentence about a lighthouse.")
    parser.add_argument("-n", type=int, default=8, help="branches that run at once")
    parser.add_argument("--keep", type=int, default=2, help="branches that survive a pruning")
    parser.add_argument("--every", type=int, default=8, help="tokens between prunings")
    parser.add_argument("--max-tokens", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if min(args.n, args.keep, args.every, args.max_tokens) < 1:
        parser.error("-n, --keep, --every and --max-tokens must be at least 1")

    model, tokenizer = load_model(args.model, args.device, args.dtype)
    if not (prompt := encode(tokenizer, args.prompt)):
        parser.error("--prompt is empty, so the model has nothing to continue")
    try:
        params = SamplingParams(
            top_p=0.95,
            repetition_penalty=1.1,
            logprobs=0,
            seed=args.seed,
            max_tokens=args.max_tokens,
            end_ids=end_ids(model, tokenizer),
        )
        answers = search(model, len(tokenizer), prompt, params, args.n, args.keep, args.every)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
    for answer in answers[: args.n]:
        text = tokenizer.decode(answer.token_ids, skip_special_tokens=True)
        print(f"{answer.score:.3f} {text!r}")


if __name__ == "__main__":
    main()
