"""GRPO on a toy reward: a small real model learns to write short words.

Each prompt is answered by a seeded group of top-p rollouts. The decoder reports each token's
"sampled" log-prob and the set that it was drawn from, and the trainer scores the token over that
same set. So the importance ratio starts at 1, as the algorithm assumes.
"""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from common import add_model_flags, load_model
from running_batch import RunningBatch
from torch import Tensor

from decoding import DynamicDecodeLayer, SamplingParams, ops

PROMPTS = [
    "The history of science",
    "My favourite place is",
    "In the morning we",
    "Economists think that",
]
TOP_P, MAX_KEPT, CLIP, ENTROPY_BONUS = 0.9, 1024, 0.2, 0.01


class Rollout(NamedTuple):
    """Each field is `[group, tokens, ...]`."""

    token_ids: Tensor
    log_probs: Tensor
    kept_ids: Tensor
    logits: Tensor  # only to show that the same logits give the same log-probs


@torch.no_grad()
def roll_out(
    model: Any, decoder: DynamicDecodeLayer, prompt: list[int], seed: int, tokens: int
) -> Rollout:
    slots, batch = list(range(decoder.capacity.max_batch_size)), RunningBatch(model)
    params = SamplingParams(
        top_p=TOP_P, seed=seed, logprobs=0, logprobs_mode="sampled", return_kept=True
    )
    decoder.setup(slots, params.split(len(slots)), prompts=[prompt] * len(slots))
    logits, steps = batch.prefill([prompt] * len(slots)), []
    while True:
        step = decoder.forward(logits, slots)
        steps.append((step.token_ids, step.log_probs, step.kept_ids, logits))
        if len(steps) == tokens:
            return Rollout(*(torch.stack(field, 1) for field in zip(*steps, strict=True)))
        logits = batch.decode(step.token_ids)


def rewards(tokenizer: Any, token_ids: Tensor) -> Tensor:
    """The share of each answer's tokens that are a word of up to three letters."""
    texts = [tokenizer.batch_decode(row[:, None]) for row in token_ids]
    short = [[t[:1] == " " and t[1:].isalpha() and len(t) <= 4 for t in row] for row in texts]
    return torch.tensor(short, dtype=torch.float32, device=token_ids.device).mean(1)


def score(logits: Tensor, rollout: Rollout) -> ops.TrainingScores:
    """Where a set was too large to be listed, top-p finds it again."""
    return ops.score_for_training(logits, rollout.token_ids, top_p=TOP_P, kept_ids=rollout.kept_ids)


def train(model: Any, tokenizer: Any, args: argparse.Namespace) -> Iterator[dict[str, float]]:
    """Yields the figures of each step."""
    decoder = DynamicDecodeLayer(args.group, len(tokenizer), device=model.device, max_kept=MAX_KEPT)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate, fused=True)
    for step, params in enumerate(SamplingParams(seed=args.seed).split(args.steps)):
        prompt = tokenizer.encode(PROMPTS[step % len(PROMPTS)])
        rollout = roll_out(model, decoder, prompt, params.seed or 0, args.tokens)
        reward = rewards(tokenizer, rollout.token_ids)
        advantage = ((reward - reward.mean()) / (reward.std() + 1e-6))[:, None]

        prompts = torch.tensor(prompt, device=model.device).expand(args.group, -1)
        inputs = torch.cat((prompts, rollout.token_ids[:, :-1]), 1)
        logits = model(inputs, logits_to_keep=args.tokens).logits[..., : len(tokenizer)]
        now = score(logits, rollout)
        ratio = (now.log_probs - rollout.log_probs).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        optimizer.zero_grad()
        (-gain - ENTROPY_BONUS * now.entropy).mean().backward()
        optimizer.step()

        same = score(rollout.logits[..., : len(tokenizer)], rollout).log_probs - rollout.log_probs
        yield {
            "reward": float(reward.mean()),
            "entropy": float(now.entropy.detach().mean()),
            "same": float(same.expm1().abs().max()),
            "recomputed": float((ratio.detach() - 1).abs().mean()),
        }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser, "distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--group", type=int, default=8, help="answers to each prompt")
    parser.add_argument("--tokens", type=int, default=10, help="of each answer")
    parser.add_argument("--learning-rate", type=float, default=6e-5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if min(args.steps, args.tokens) < 1 or args.group < 2:
        parser.error("--steps and --tokens must be at least 1, and --group at least 2")

    model, tokenizer = load_model(args.model, args.device, args.dtype or "float32")
    print("step  reward  entropy  |ratio - 1|: worst on the same logits, mean on recomputed ones")
    for step, figures in enumerate(train(model, tokenizer, args), 1):
        line = "{reward:6.2f}  {entropy:7.2f}  {same:8.1e}  {recomputed:8.1e}".format(**figures)
        print(f"{step:4}  {line}", flush=True)


if __name__ == "__main__":
    main()
