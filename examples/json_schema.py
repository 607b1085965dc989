"""Make a model answer in JSON that fits a schema, with llguidance's token masks.

Each step, llguidance writes one row of bits per request, and the decoder applies them while it
reads the logits. Run `python examples/json_schema.py --help` for the flags.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from common import add_model_flags, cache_keyword, encode, end_ids, load_model

from decoding import DynamicDecodeLayer, FinishReason, SamplingParams

try:
    import jsonschema
    import llguidance
    import llguidance.hf
    import llguidance.torch
except ModuleNotFoundError as error:
    raise SystemExit(f'{error}. This example needs: pip install ".[examples]"') from None

PROMPT = (
    "Describe a large city in JSON: its name, continent and population, and if it is a capital."
)
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "continent": {"enum": ["Africa", "America", "Asia", "Europe", "Oceania"]},
        "population": {"type": "integer", "minimum": 1, "maximum": 50_000_000},
        "is_capital": {"type": "boolean"},
    },
    "required": ["name", "continent", "population", "is_capital"],
    "additionalProperties": False,
}


def make_matcher(tokenizer: Any, schema: Any, end_id: int) -> llguidance.LLMatcher:
    """The schema's grammar. It has no optional white space, in which small models get lost."""
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    vocabulary = llguidance.hf.from_tokenizer(tokenizer, eos_token=end_id)
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
    if matcher.is_error():
        raise SystemExit(f"Cannot use this schema: {matcher.get_error()}")
    return matcher


@torch.inference_mode()
def generate(
    model: Any, tokenizer: Any, prompt: list[int], schema: Any, requests: list[SamplingParams]
) -> list[tuple[str, FinishReason]]:
    """One answer to the prompt for each request, and why it ended."""
    count, vocab, device = len(requests), len(tokenizer), model.device
    first = make_matcher(tokenizer, schema, requests[0].end_ids[0])
    matchers = [first.deep_copy() for _ in requests]
    bitmask = llguidance.torch.allocate_token_bitmask(count, vocab)
    decoder, slots = DynamicDecodeLayer(count, vocab, device=device), list(range(count))
    decoder.setup(slots, requests, prompts=[prompt] * count)

    ids, cache = torch.tensor([prompt] * count, device=device), None
    keyword, reasons = cache_keyword(model), [FinishReason.NONE] * count
    while FinishReason.NONE in reasons:
        output = model(input_ids=ids, use_cache=True, **{keyword: cache})
        for row, matcher in enumerate(matchers):  # on the CPU, while a GPU runs the model
            llguidance.torch.fill_next_token_bitmask(matcher, bitmask, row)
        result = decoder.forward(output.logits[:, -1], slots, token_bitmask=bitmask.to(device))
        reasons = [FinishReason(reason) for reason in result.finish_reasons.tolist()]
        for matcher, token, reason in zip(
            matchers, result.token_ids.tolist(), reasons, strict=True
        ):
            if reason == FinishReason.NONE and not matcher.consume_token(token):
                raise RuntimeError(matcher.get_error())
        ids, cache = result.token_ids[:, None], output[keyword]

    texts = [tokenizer.decode(decoder.output_ids(slot), skip_special_tokens=True) for slot in slots]
    return list(zip(texts, reasons, strict=True))


def read_schema(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # from bytes, json finds the encoding
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read the schema {path}: {error}") from None


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--schema", type=Path, help="a JSON Schema file; default: one for a city")
    parser.add_argument("--answers", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--max-tokens", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args(argv)
    if min(args.answers, args.max_tokens) < 1:
        parser.error("--answers and --max-tokens must be at least 1")

    schema = read_schema(args.schema) if args.schema else SCHEMA
    model, tokenizer = load_model(args.model, args.device, args.dtype)
    ends = end_ids(model, tokenizer)
    params = SamplingParams(
        temperature=0.8, top_p=0.95, seed=args.seed, end_ids=ends, max_tokens=args.max_tokens
    )
    prompt = encode(tokenizer, args.prompt)
    for text, reason in generate(model, tokenizer, prompt, schema, params.split(args.answers)):
        if reason != FinishReason.END_ID:
            hint = "; raise --max-tokens" if reason == FinishReason.LENGTH else ""
            raise SystemExit(f"An answer ended early ({reason.name}){hint}: {text}")
        jsonschema.validate(json.loads(text), schema)
        print(text)


if __name__ == "__main__":
    main()
