"""Beam search with a real model: the decoder names each beam's parent, and the KV cache follows."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
from common import add_model_flags, cache_keyword, encode, end_ids, load_model

from decoding import Beam, DynamicDecodeLayer, SamplingParams


@torch.inference_mode()
def search(model: Any, vocab_size: int, prompt: list[int], params: SamplingParams) -> list[Beam]:
    """The best sequences that follow the prompt."""
    width, keyword = params.beam_width, cache_keyword(model)
    decoder = DynamicDecodeLayer(width, vocab_size, device=model.device, max_beam_width=width)
    slots = list(range(width))
    decoder.setup(slots, params, prompts=[prompt] * width)

    # The prompt is read once. After the first step, row 0 is the parent of every beam.
    output = model(torch.tensor([prompt], device=model.device), use_cache=True)
    while True:
        step = decoder.forward(output.logits[:, -1].expand(width, -1), slots)
        if step.finish_reasons[0]:
            return decoder.beams(slots[0])
        cache = output[keyword]
        cache.reorder_cache(step.parents)
        output = model(step.token_ids[:, None], use_cache=True, **{keyword: cache})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--prompt", default="Write one sentence about a lighthouse.")
    parser.add_argument("--width", type=int, default=4)
    parser.add_argument("--length-penalty", type=float, default=1.0)
    parser.add_argument("--max-tokens", type=int, default=40)
    args = parser.parse_args(argv)
    if args.width < 2:
        parser.error(f"--width must be at least 2, not {args.width}")

    model, tokenizer = load_model(args.model, args.device, args.dtype)
    try:
        params = SamplingParams(
            beam_width=args.width,
            n_best=args.width,
            length_penalty=args.length_penalty,
            max_tokens=args.max_tokens,
            end_ids=end_ids(model, tokenizer),
        )
        beams = search(model, len(tokenizer), encode(tokenizer, args.prompt), params)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    for beam in beams:
        text = tokenizer.decode(beam.token_ids, skip_special_tokens=True)
        print(f"{beam.score:.3f} {beam.finish_reason.name} {text!r}")


if __name__ == "__main__":
    main()
