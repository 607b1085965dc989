"""Which request has which slot of the decoder."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from decoding import DynamicDecodeLayer, SamplingParams
from decoding.engines.extras import short_message
from decoding.engines.sglang import settings
from decoding.engines.sglang.engine import Engine, Req, log


@dataclass
class Served:
    """A request that the decoder samples."""

    slot: int
    params: SamplingParams
    seed: int
    has_extras: bool
    wants_given_ids: bool
    """Whether it has a `token_ids_logprob`, even an empty one."""
    prompt: Sequence[int]
    """Empty without extras: none of SGLang's own samplers looks at the prompt."""


class Slots:
    """Gives each admitted request a slot, or leaves it to the stock sampler.

    SGLang allows thousands of running requests by default, and few servers ever hold as many. So
    the slots are not its own, and the decoder starts small and doubles when it is full.

    Args:
        build: Makes a decoder with a given number of slots.
        seed: Starts the seeds of unseeded requests. Ranks that sample the same batches pass the
            same one; as they admit the same requests in the same order, they then draw alike.
    """

    def __init__(
        self, engine: Engine, build: Callable[[int], DynamicDecodeLayer], size: int, seed: str
    ) -> None:
        self.decoder = build(size)
        self.served: dict[Req, Served] = {}
        self.changed = False
        self._engine, self._build = engine, build
        self._seeds = random.Random(seed)
        self._free: list[int] = []
        self._outputs_to_set_up: dict[Req, list[int]] = {}
        self._closed: str | None = None

    def refusal(self, req: Req) -> str | None:
        """The message for a request whose extras are bad, or would be lost to the stock sampler."""
        if reason := self._stock_reason(req):
            return settings.refusal(req, reason)
        try:
            if extras := settings.extras_of(req):
                self.decoder.validate(settings.params_of(req, self._engine, extras))
        except ValueError as error:
            return f"custom_params: {short_message(error)}"
        return None

    def admit(self, reqs: Sequence[Req]) -> None:
        """Note new requests, further chunks of a prompt, and returns from a retraction.

        This leaves the device alone. The overlap scheduler admits on one stream while an earlier
        step may still be sampling on another, in the very slot that is given away here.
        """
        for req in reqs:
            self.release(req)
            if reason := self._stock_reason(req):
                log.once(f"the stock sampler serves requests with {reason}")
                continue
            try:
                self._take(req)
            except ValueError as error:
                _say_refused(error)
        self.changed = True

    def release(self, req: Req) -> None:
        if served := self.served.pop(req, None):
            self._free.append(served.slot)
            self._outputs_to_set_up.pop(req, None)
            self.changed = True

    def close(self, reason: str) -> None:
        """Leave all requests to the stock sampler from now on."""
        self._closed = reason
        for req in list(self.served):
            self.release(req)

    def flush(self) -> None:
        """Set up the admitted requests. Call this on the stream that samples."""
        slots_used = len(self.served) + len(self._free)
        if slots_used > self.decoder.capacity.max_batch_size:
            self._grow(slots_used)
        try:
            self._set_up()
        except ValueError:  # rare, so only now is each request checked by itself
            self._drop_refused()
            self._set_up()
        self._outputs_to_set_up.clear()
        self.changed = False

    def _stock_reason(self, req: Req) -> str | None:
        return self._closed or settings.stock_reason(req, self._engine)

    def _take(self, req: Req) -> None:
        # SGLang runs one step even for a request that has been turned down for its extras.
        extras = {} if req.to_finish else settings.extras_of(req)
        params = settings.params_of(req, self._engine, extras)
        seed = req.sampling_params.sampling_seed
        if seed is None:
            seed = self._seeds.getrandbits(63)
        slot = self._free.pop() if self._free else len(self.served)
        prompt = list(req.origin_input_ids) if extras else ()
        wants_given_ids = req.logprob.token_ids_logprob is not None
        self.served[req] = Served(slot, params, seed, bool(extras), wants_given_ids, prompt)
        self._outputs_to_set_up[req] = list(req.output_ids)

    def _set_up(self) -> None:
        new = [self.served[req] for req in self._outputs_to_set_up]
        if not new:
            return
        prompts = [served.prompt for served in new]
        outputs = list(self._outputs_to_set_up.values())
        self.decoder.setup(
            [served.slot for served in new],
            [served.params for served in new],
            prompts if any(prompts) else None,
            outputs if any(outputs) else None,
            seeds=[served.seed for served in new],
        )

    def _drop_refused(self) -> None:
        for req, output in list(self._outputs_to_set_up.items()):
            served = self.served[req]
            try:
                self.decoder.validate(served.params, len(served.prompt), len(output))
            except ValueError as error:
                self.release(req)
                _say_refused(error)

    def _grow(self, slots_used: int) -> None:
        # The decoder is asked, since under overlap `req.output_ids` lacks the last token.
        running = [req for req in self.served if req not in self._outputs_to_set_up]
        outputs = self.decoder.outputs([self.served[req].slot for req in running])
        self._outputs_to_set_up.update(zip(running, outputs, strict=True))
        self.decoder = self._build(1 << (slots_used - 1).bit_length())


def _say_refused(error: ValueError) -> None:
    log.once("the stock sampler serves requests beyond our limits", short_message(error))
