"""A small serving engine: a queue of prompts, a few batch slots, and a real model.

Each request has its own sampling parameters. It joins the running batch as soon as a slot is
free and leaves as soon as it ends, while the others carry on. Results are read one step behind,
so the device need not wait for the host. When the KV cache is full, the youngest request is
preempted, and later continues as if it had never left: with any --room, the text is the same,
as far as the model's own rounding allows.
"""

import argparse
import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from common import add_model_flags, encode, end_ids, load_model
from running_batch import RunningBatch

from decoding import DecodeResult, DynamicDecodeLayer, FinishReason, RequestState, SamplingParams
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
    error: str | None = None
    state: RequestState[SamplingParams] | None = None  # from when it was last preempted


class Engine:
    """Schedules requests into slots, and alternates between the model and the decoder.

    `room` is how many tokens the KV cache may hold, unless a single request needs more.
    """

    def __init__(self, model: Any, vocab_size: int, slots: int, room: float = math.inf) -> None:
        config = model.config.get_text_config()
        self.batch, self.room = RunningBatch(model), room
        self.decoder = DynamicDecodeLayer(
            max_batch_size=slots,
            vocab_size=min(vocab_size, config.vocab_size),
            vocab_size_padded=config.vocab_size,
            max_seq_len=min(8192, getattr(config, "max_position_embeddings", 8192)),
            device=model.device,
        )
        self.decoder.warmup(model.dtype)
        self.free = list(range(slots))
        self.waiting, self.running = deque[Request](), list[Request]()
        self.tokens = torch.empty(0)  # the last of each running request, on the device
        self.unread: tuple[list[Request], DecodeResult] | None = None
        self.preemptions, self.sampler_seconds = 0, 0.0

    @torch.inference_mode()
    def serve(self, requests: list[Request]) -> Iterator[tuple[Request, str]]:
        """Run all the requests. For every token, yield its request and the text that it adds."""
        self.waiting += requests
        while self.waiting or self.running:
            if self._fits(self.running):
                step = self._step()  # which the device runs while the last one is read
                yield from self._read()
                self.unread = step
            else:
                yield from self._read()  # this may finish requests, and so make room
                while not self._fits(self.running):
                    self._preempt()

    def _fits(self, requests: list[Request]) -> bool:
        tokens = sum(len(request.prompt) + request.generated + 1 for request in requests)
        return tokens <= self.room or len(requests) <= 1

    def _step(self) -> tuple[list[Request], DecodeResult]:
        """Queue one step. Return its requests, and its result, which is on its way to the host."""
        logits = [self.batch.decode(self.tokens)] if self.running else []
        sequences = []
        while self.waiting and self.free and self._fits([*self.running, self.waiting[0]]):
            sequences.append(self._admit(self.waiting.popleft()))
        if sequences:
            logits.append(self.batch.prefill(sequences))
        scores = torch.cat(logits)
        with self._timed():
            out = self.decoder.forward(scores, [request.slot for request in self.running])
            self.tokens = out.token_ids
            return list(self.running), out.to("cpu", non_blocking=True)

    def _admit(self, request: Request) -> list[int]:
        """Give a request a slot, and return the tokens that the model has to read."""
        request.slot = self.free.pop(0)
        self.running.append(request)
        with self._timed():
            if request.state is None:
                self.decoder.setup([request.slot], request.params, prompts=[request.prompt])
                return request.prompt
            self.decoder.restore([request.slot], [request.state])
            return [*request.state.prompt, *request.state.output]

    def _preempt(self) -> None:
        """Put the youngest request back at the head of the queue. Its KV cache is dropped."""
        request = self.running[-1]
        with self._timed():
            (request.state,) = self.decoder.export([request.slot])
        self._remove([request])
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _read(self) -> Iterator[tuple[Request, str]]:
        """Pass on the tokens of the last step. The next may already hold requests that end here."""
        if self.unread is None:
            return
        (requests, out), self.unread = self.unread, None
        rows = zip(requests, out.token_ids.tolist(), out.finish_reasons.tolist(), strict=True)
        for request, token, reason in rows:
            if not request.finish:
                yield request, self._advance(request, token, FinishReason(reason))
        if ended := [request for request in self.running if request.finish]:
            self._remove(ended)

    def _advance(self, request: Request, token: int, reason: FinishReason) -> str:
        text = ""
        if reason == FinishReason.ERROR:  # a failed row adds no token
            request.error = self.decoder.error(request.slot)
        else:
            request.generated += 1
            text = request.stream.push(token)
        request.finish = FinishReason.STOP_WORD if request.stream.matched else reason
        return text + request.stream.flush() if request.finish else text

    def _remove(self, leaving: list[Request]) -> None:
        slots = [request.slot for request in leaving]
        with self._timed():
            self.decoder.release(slots)
        self.free += slots
        stay = [row for row, request in enumerate(self.running) if request.slot not in slots]
        self.batch.keep(stay)
        self.running, self.tokens = [self.running[row] for row in stay], self.tokens[stay]

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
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
        if request.error:
            print(f"{tag} has failed: {request.error}")


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_flags(parser)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="default: eight built-in ones")
    parser.add_argument("--slots", type=int, default=3, help="requests that run at once")
    parser.add_argument("--room", type=int, default=200, help="tokens that the KV cache holds")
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

    engine = Engine(model, len(tokenizer), args.slots, args.room)
    print(f"{args.model} on {model.device}, sampling on the {engine.decoder.backend} back end\n")
    start = time.perf_counter()
    show(engine.serve(requests), titles)
    seconds = time.perf_counter() - start

    for request, text in zip(requests, args.prompts, strict=True):
        print(f"\n#{request.number} {text}\n{request.stream.text.strip()}")
    tokens = sum(request.generated for request in requests)
    print(
        f"\n{len(requests)} requests in {args.slots} slots, with {engine.preemptions} preemptions: "
        f"{tokens} tokens in {seconds:.2f} s, {tokens / seconds:.0f} tokens/s; the sampler took "
        f"{engine.sampler_seconds / seconds:.1%} of the host's time"
    )


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse_args(argv))
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
