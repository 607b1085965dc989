"""Show what each setting does to the next token's probabilities, as a table and a picture.

For example: explain.py "Name a colour." temperature=1.5 top_k=8 top_p=0.8
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from common import add_model_flags, encode, end_ids, load_model
from pydantic import ValidationError
from torch import Tensor

from decoding import DynamicDecodeLayer, SamplingParams

DEFAULTS = ["repetition_penalty=1.3", "temperature=1.2", "top_k=8", "top_p=0.8"]
# The fields that turn a layer on, in the order in which the layers act.
ORDER = (
    *("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("dry_multiplier", "min_tokens", "bad_words", "no_repeat_ngram_size", "allowed_ids"),
    *("thinking_budget", "top_n_sigma", "temperature", "min_p", "top_k", "top_p", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "xtc_probability"),
)


def read_settings(settings: list[str]) -> SamplingParams:
    """Parameters from words like top_k=5; values are JSON, or else text."""
    fields: dict[str, Any] = {"seed": 0}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals:
            raise ValueError(f"{setting!r} is not like top_k=5; put a prompt in quotes")
        try:
            fields[name] = json.loads(value)
        except json.JSONDecodeError:
            fields[name] = value
    try:
        return SamplingParams(**fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(": ".join([*map(str, first["loc"][:1]), first["msg"]])) from None


def stages(params: SamplingParams) -> dict[str, SamplingParams]:
    """For each layer that is on, its label and the parameters that turn off all after it."""
    order = list(ORDER)
    if params.min_p_last:
        order.remove("min_p")
        order.insert(order.index("top_p") + 1, "min_p")
    off = {name: SamplingParams.model_fields[name].default for name in order}
    found = {"model": params.model_copy(update=off)}
    for name in order:
        if (value := getattr(params, name)) != off.pop(name):
            label = f"{name}={value:g}" if isinstance(value, int | float) else name
            found[label] = params.model_copy(update=off)
    return found


def probabilities(
    logits: Tensor, params: list[SamplingParams], prompt: list[int], answer: list[int]
) -> Tensor:
    """One row for each of `params`: the distribution that the decoder draws from."""
    rows, slots = len(params), list(range(len(params)))
    decoder = DynamicDecodeLayer(
        rows, len(logits), max_seq_len=len(prompt) + len(answer) + 1, device=logits.device
    )
    decoder.setup(slots, params, [prompt] * rows, [answer] * rows)
    probs = decoder.forward(logits.expand(rows, -1), slots, return_probs=True).probs
    assert probs is not None
    return probs.cpu()


def percent(p: float) -> str:
    return "-" if p == 0 else "<0.1%" if p < 0.0005 else f"{p:.1%}"


def print_table(tokens: list[str], labels: list[str], shown: Tensor, kept: list[int]) -> None:
    rows = [["token", *labels]]
    rows += [[t, *map(percent, p)] for t, p in zip(tokens, shown.T.tolist(), strict=True)]
    rows += [["tokens kept", *(f"{n:,}" for n in kept)]]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print(name.ljust(first), *map(str.rjust, cells, widths), sep="  ")


def draw(
    path: Path, title: str, tokens: list[str], labels: list[str], shown: Tensor, kept: list[int]
) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    size = max(6.5, 1.4 + 2.1 * len(labels)), 1.6 + 0.3 * len(tokens)
    colours = ["#0072b2"] * (len(tokens) - 1) + ["0.6"]
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=size, layout="constrained")
        panels = figure.subplots(1, len(labels), sharex=True, sharey=True, squeeze=False)[0]
        for step, (panel, row) in enumerate(zip(panels, shown.tolist(), strict=True)):
            bars = panel.barh(range(len(tokens)), row, color=colours)
            panel.bar_label(bars, [percent(p) for p in row], padding=3, fontsize=9)
            heading = f"{'then ' * bool(step)}{labels[step]}\n{kept[step]:,} tokens kept"
            panel.set_title(heading, loc="left", fontsize=10)
            panel.set(xticks=[], xlim=(0, 1.35 * float(shown.max())))
            panel.tick_params(left=False)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0].set_yticks(range(len(tokens)), tokens)
        panels[0].set_ylim(len(tokens) - 0.4, -0.6)
        figure.suptitle(title)
        figure.savefig(path, dpi=120)


def explain(args: argparse.Namespace) -> None:
    params = read_settings(args.settings)
    if args.top < 1:
        raise ValueError(f"--top must be at least 1, not {args.top}")
    model, tokenizer = load_model(args.model, args.device, args.dtype)
    params = params.model_copy(update={"end_ids": params.end_ids or end_ids(model, tokenizer)})
    prompt = encode(tokenizer, args.prompt)
    answer = tokenizer.encode(args.answer, add_special_tokens=False)
    if not prompt:
        raise ValueError("the prompt is empty")
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + answer], device=args.device)).logits[0, -1]

    steps = stages(params)
    probs = probabilities(logits[: len(tokenizer)], list(steps.values()), prompt, answer)
    ids = probs.amax(0).topk(min(args.top, probs.shape[1])).indices  # likely at any step
    ids = ids[probs[0, ids].argsort(descending=True)]
    shown = torch.cat([probs[:, ids], probs.index_fill(1, ids, 0).sum(1, keepdim=True)], 1)
    tokens = [*(repr(tokenizer.decode([token])) for token in ids.tolist()), "all others"]
    table = tokens, list(steps), shown, probs.count_nonzero(1).tolist()
    print_table(*table)
    text = f"{args.prompt} {args.answer}".strip()
    draw(args.picture, f"The next token after {'…' * (len(text) > 50) + text[-50:]!r}", *table)
    print(f"\nPicture: {args.picture}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", default="Cats or dogs? Answer in one word.")
    add("settings", nargs="*", default=DEFAULTS, help="fields of SamplingParams, like top_k=5")
    add("--answer", default="", help="what has been generated so far")
    add("--top", type=int, default=10, help="how many tokens to show")
    add("--picture", type=Path, default="explain.png", help="default: %(default)s")
    add_model_flags(parser)
    try:
        explain(parser.parse_intermixed_args(argv))
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
