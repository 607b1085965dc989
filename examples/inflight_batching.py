"""A small serving engine: a queue of prompts, a few batch slots, and a real model.

Each request has its own sampling parameters. It joins the running batch as soon as a slot is
free and leaves as soon as it ends, while the others carry on.
"""

import argparse
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from common import add_model_flags, cache_keyword, encode, end_ids, load_model
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from decoding import DynamicDecodeLayer, FinishReason, SamplingParams
from decoding.stop_strings import StopStrings

PROMPTS = [
    "The three largest planets of the solar system are",
    "Once upon a time, a lighthouse keeper found",
    "A good recipe for pancakes starts with",
    "In one sentence, a hash table is",
    "The best thing about autumn is",
    "A short poem about the sea:",
    "The sky is blue because",
    "Two tips for learning a language:",
]
# The requests take these in turn.
STYLES: list[dict[str, Any]] = [
    {"temperature": 0, "max_tokens": 32},
    {"temperature": 0.9, "top_p": 0.9, "max_tokens": 64},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.2, "max_tokens": 48},
    {"temperature": 0.3, "top_k": 50, "max_tokens": 24},
    {"min_p": 0.1, "presence_penalty": 0.5, "frequency_penalty": 0.5, "max_tokens": 40},
]


@dataclass
class Request:
    """What a client asked for, and how far it has come."""

    number: int
    prompt: list[int]
    params: SamplingParams
    stream: StopStrings
    slot: int = -1
    generated: int = 0
    finish: FinishReason = FinishReason.NONE


class RunningBatch:
    """The model with the KV cache of the running requests: one row each, padded on the left."""

    def __init__(self, model: Any) -> None:
        self.model, self.cache_keyword = model, cache_keyword(model)
        self.cache = DynamicCache()
        self.mask = torch.zeros(0, 0, dtype=torch.long, device=model.device)  # 0 is padding

    def prefill(self, prompts: list[list[int]]) -> Tensor:
        """Add a row for each prompt, after the others, and return the new rows' logits."""
        rows = [torch.tensor([prompt], device=self.model.device) for prompt in prompts]
        tokens, mask = _stack(rows, 1), _stack([torch.ones_like(row) for row in rows], 1)
        cache = DynamicCache()
        logits = self._forward(tokens, mask, cache)
        if len(self.mask):
            for old, new in zip(self.cache.layers, cache.layers, strict=True):
                new.keys = _stack([old.keys, new.keys], 2)
                new.values = _stack([old.values, new.values], 2)
            mask = _stack([self.mask, mask], 1)
        self.cache, self.mask = cache, mask
        return logits

    def decode(self, tokens: Tensor) -> Tensor:
        """Feed one token to every row, and return the logits of the next."""
        self.mask = pad(self.mask, (0, 1), value=1)
        return self._forward(tokens[:, None], self.mask, self.cache)

    def keep(self, rows: list[int]) -> None:
        """Drop all other rows, and the columns that only they used."""
        mask = self.mask[rows]
        first = int((mask.sum(0) == 0).sum())
        self.mask = mask[:, first:]
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys[rows, :, first:], layer.values[rows, :, first:]

    def _forward(self, tokens: Tensor, mask: Tensor, cache: Any) -> Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self.model(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self.cache_keyword: cache},
        )
        logits: Tensor = output.logits[:, -1]
        return logits


def _stack(parts: list[Tensor], dim: int) -> Tensor:
    """Join batches, after padding the start of dimension `dim` with zeros to one length."""
    length = max(part.shape[dim] for part in parts)
    later = (0, 0) * (parts[0].dim() - 1 - dim)
    return torch.cat([pad(part, (*later, length - part.shape[dim], 0)) for part in parts])


class Engine:
    """Schedules requests into slots, and alternates between the model and the decoder."""

    def __init__(self, model: Any, vocab_size: int, slots: int) -> None:
        config = model.config.get_text_config()
        self.batch = RunningBatch(model)
        self.decoder = DynamicDecodeLayer(
            max_batch_size=slots,
            vocab_size=min(vocab_size, config.vocab_size),
            vocab_size_padded=config.vocab_size,
            max_seq_len=min(8192, getattr(config, "max_position_embeddings", 8192)),
            device=model.device,
        )
        self.decoder.warmup(model.dtype)
        self.free = list(range(slots))
        self.sampler_seconds = 0.0

    @torch.inference_mode()
    def serve(self, requests: list[Request]) -> Iterator[tuple[Request, str]]:
        """Run all the requests. For every token, yield its request and the text that it adds."""
        waiting, running = deque(requests), list[Request]()
        tokens = torch.empty(0)
        while waiting or running:
            logits = [self.batch.decode(tokens)] if running else []
            if joining := self._admit(waiting):
                logits.append(self.batch.prefill([request.prompt for request in joining]))
                running += joining
            scores = torch.cat(logits)

            with self._timed():
                out = self.decoder.forward(scores, [request.slot for request in running])
                ids, reasons = out.token_ids.tolist(), out.finish_reasons.tolist()

            for request, token, reason in zip(running, ids, reasons, strict=True):
                yield request, self._advance(request, token, FinishReason(reason))
            tokens = out.token_ids
            stay = [row for row, request in enumerate(running) if not request.finish]
            if len(stay) < len(running):
                self.batch.keep(stay)
                running, tokens = [running[row] for row in stay], tokens[stay]

    def _admit(self, waiting: deque[Request]) -> list[Request]:
        joining = [waiting.popleft() for _ in range(min(len(waiting), len(self.free)))]
        for request in joining:
            request.slot = self.free.pop(0)
            with self._timed():
                self.decoder.setup([request.slot], request.params, prompts=[request.prompt])
        return joining

    def _advance(self, request: Request, token: int, reason: FinishReason) -> str:
        text = ""
        if reason != FinishReason.ERROR:  # a failed row adds no token
            request.generated += 1
            text = request.stream.push(token)
        request.finish = FinishReason.STOP_WORD if request.stream.matched else reason
        if request.finish:
            text += request.stream.flush()
            with self._timed():
                self.decoder.release([request.slot])
            self.free.append(request.slot)
        return text

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        if self.decoder.device.type != "cpu":  # so that the model's queued work is not counted
            torch.accelerator.synchronize(self.decoder.device)
        start = time.perf_counter()
        yield
        self.sampler_seconds += time.perf_counter() - start


def show(events: Iterator[tuple[Request, str]], titles: list[str]) -> None:
    """Print the requests' text as it comes, a few words to a line."""
    unshown: dict[int, str] = {}
    for request, text in events:
        tag = f"#{request.number}"
        if request.number not in unshown:
            print(f"{tag} joins in slot {request.slot}: {titles[request.number]}")
        line = unshown.get(request.number, "")
        if len(line) >= 40 and not text[:1].isalnum():
            print(f"{tag}   {line!r}", flush=True)
            line = ""
        unshown[request.number] = line + text
        if request.finish:
            print(f"{tag}   {line + text!r}")
            print(f"{tag} leaves after {request.generated} tokens: {request.finish.name}")


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="default: eight built-in ones")
    parser.add_argument("--slots", type=int, default=3, help="requests that run at once")
    parser.add_argument("--temperature", type=float, help="for all requests; 0 is greedy")
    parser.add_argument("--max-tokens", type=int, help="for all requests")
    parser.add_argument("--stop", action="append", help="a stop string; may be repeated")
    parser.add_argument("--seed", type=int, default=0, help="of the first request")
    return parser.parse_args(argv)


def run(args: argparse.Namespace) -> None:
    model, tokenizer = load_model(args.model, args.device, args.dtype)
    overrides = {"temperature": args.temperature, "max_tokens": args.max_tokens}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    requests, titles = [], []
    for number, (text, style) in enumerate(zip(args.prompts, itertools.cycle(STYLES))):
        prompt, fields = encode(tokenizer, text), style | overrides
        if not prompt:
            raise ValueError(f"prompt #{number} is empty, so the model has nothing to continue")
        params = SamplingParams(
            **fields, seed=args.seed + number, end_ids=end_ids(model, tokenizer)
        )
        requests.append(Request(number, prompt, params, StopStrings(tokenizer, args.stop, prompt)))
        titles.append(f"{text!r} ({', '.join(f'{k}={v}' for k, v in fields.items())})")

    engine = Engine(model, len(tokenizer), args.slots)
    print(f"{args.model} on {model.device}, sampling on the {engine.decoder.backend} back end\n")
    start = time.perf_counter()
    show(engine.serve(requests), titles)
    seconds = time.perf_counter() - start

    for request, text in zip(requests, args.prompts, strict=True):
        print(f"\n#{request.number} {text}\n{request.stream.text.strip()}")
    tokens = sum(request.generated for request in requests)
    print(
        f"\n{len(requests)} requests in {args.slots} slots: {tokens} tokens in {seconds:.2f} s, "
        f"{tokens / seconds:.0f} tokens/s; the sampler took "
        f"{engine.sampler_seconds / seconds:.1%} of the time"
    )


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse_args(argv))
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
