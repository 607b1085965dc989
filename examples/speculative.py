"""Speculative decoding with drafts looked up in the prompt: the same text in fewer model steps."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
from common import add_model_flags, cache_keyword, encode, end_ids, load_model

from decoding import DynamicDecodeLayer, SamplingParams

PROMPT = """Repeat this function, but call it total_price:

def total(items):
    result = 0
    for item in items:
        result += item.price * item.count
    return result
"""


def look_up(tokens: list[int], count: int, longest: int = 3) -> list[int]:
    """Up to `count` tokens that followed the sequence's last few when those last occurred."""
    for n in range(longest, 0, -1):
        for start in reversed(range(len(tokens) - n)):
            if tokens[start : start + n] == tokens[-n:]:
                return tokens[start + n : start + n + count]
    return []


@torch.inference_mode()
def generate(
    model: Any, vocab_size: int, prompt: list[int], params: SamplingParams, drafts: int
) -> tuple[list[int], list[int]]:
    """The output, and how many of its tokens each model step added."""
    decoder = DynamicDecodeLayer(1, vocab_size, device=model.device, max_draft_tokens=drafts)
    decoder.setup([0], params, prompts=[prompt])
    keyword, cache, unseen, added = cache_keyword(model), None, prompt, []
    while True:
        draft = look_up(prompt + decoder.output_ids(0), drafts)
        ids = torch.tensor([unseen + draft], device=model.device)
        output = model(ids, use_cache=True, **{keyword: cache})
        logits = output.logits[:, -len(draft) - 1 :]
        step = decoder.verify(logits, [0], [draft]) if draft else decoder.forward(logits[:, 0], [0])
        added.append(int(step.num_tokens[0]))
        if step.finish_reasons[0]:
            return decoder.output_ids(0), added
        # The model has seen every draft, but not the one token that follows the accepted ones.
        cache, unseen = output[keyword], decoder.output_ids(0)[-1:]
        if rejected := len(draft) - (added[-1] - 1):
            cache.crop(-rejected)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.set_defaults(dtype="float32")  # in 16 bits, logits depend on how many tokens are fed
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--drafts", type=int, default=6, help="the most tokens of a draft")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args(argv)

    model, tokenizer = load_model(args.model, args.device, args.dtype)
    prompt = encode(tokenizer, args.prompt)
    try:
        params = SamplingParams(
            temperature=args.temperature,
            top_p=0.9,
            seed=args.seed,
            max_tokens=args.max_tokens,
            end_ids=end_ids(model, tokenizer),
        )
        output, added = generate(model, len(tokenizer), prompt, params, args.drafts)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    plain, _ = generate(model, len(tokenizer), prompt, params, drafts=0)

    print(tokenizer.decode(output, skip_special_tokens=True), end="\n\n")
    print("Tokens added by each step:", *added)
    print(f"{len(output)} tokens in {len(added)} steps: {len(output) / len(added):.2f} per step.")
    print("Without drafts the text is", "the same." if plain == output else "different.")


if __name__ == "__main__":
    main()
