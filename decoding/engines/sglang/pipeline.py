"""The step: one `forward` in place of SGLang's penalties, masks, bias and sampler."""

from typing import Any

import torch
from torch import Tensor

from decoding.engines.sglang.engine import Engine, Req, log
from decoding.engines.sglang.log_probs import LogProbs
from decoding.engines.sglang.slots import Slots


class Batch:
    """What stays the same from step to step while the same requests run."""

    def __init__(self, reqs: list[Req], slots: Slots, engine: Engine) -> None:
        served = [slots.served.get(req) for req in reqs]
        self.reqs = list(reqs)
        self.shape = len(reqs), engine.vocab_size
        self.slots = engine.to_device([each.slot if each else -1 for each in served])
        # A request that ended after its batch was made has a row, but nobody reads its token.
        self.stock = [
            req for req, each in zip(reqs, served, strict=True) if not (each or req.finished())
        ]
        self.all_stock = len(self.stock) == len(reqs)
        self.log_probs = LogProbs(served)


class Pipeline:
    """Stands in for SGLang's `SamplingPipeline`, which does whatever this does not."""

    def __init__(self, stock: Any, engine: Engine, slots: Slots) -> None:
        self._stock, self._engine, self.slots = stock, engine, slots
        self.launched: list[Req] = []
        """The request of each row of the next step."""
        self._batch = Batch([], slots, engine)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def sample(self, logits_output: Any, forward_batch: Any, **options: Any) -> Any:
        batch = self._batch
        if self.slots.changed or self.launched != batch.reqs:
            self.slots.flush()
            batch = self._batch = Batch(self.launched, self.slots, self._engine)
        if batch.all_stock:
            return self._stock.sample(logits_output, forward_batch, **options)
        logits, info = logits_output.next_token_logits, forward_batch.sampling_info
        if logits.shape != batch.shape:
            self._give_up(logits)
            return self._stock.sample(logits_output, forward_batch, **options)

        self._engine.check_nan(logits)
        bitmask = self._bitmask(logits, info.grammars) if info.grammars else None
        step = self.slots.decoder.forward(logits, batch.slots, bitmask)
        tokens = step.token_ids
        if self._engine.sampling_ranks > 1 and (info.grammars or self._engine.always_syncs):
            self._agree(tokens, batch, info)

        if not batch.stock:
            if forward_batch.return_logprob:
                batch.log_probs.write(step, logits_output, masked=bool(info.grammars))
            return tokens

        # The stock pipeline takes whole batches and overwrites the logits, so it comes second.
        if all(req.sampling_params.sampling_seed is None for req in batch.stock):
            info.sampling_seeds = None  # one of our seeds would make it sort every row
        stock_tokens = self._stock.sample(logits_output, forward_batch, **options)
        ours = batch.slots >= 0
        if forward_batch.return_logprob:
            batch.log_probs.merge(step, logits_output, ours, masked=bool(info.grammars))
        return torch.where(ours, tokens, stock_tokens)

    def _bitmask(self, logits: Tensor, grammars: list[Any]) -> Tensor | None:
        """The grammars' mask if the step can take it; otherwise it is applied here."""
        mask = self._engine.grammar_mask(grammars)
        words: Tensor = mask.vocab_mask
        # Outlines has a bool for each token. llguidance's mask may end before the vocabulary does,
        # and we would mask the rest in every row. "Raw" log-probs would not see the mask.
        fits = words.dtype == torch.int32 and 32 * words.shape[1] >= self._engine.vocab_size
        if fits and not self._engine.original_logprobs:
            return words
        mask.apply(logits)
        return None

    def _agree(self, tokens: Tensor, batch: Batch, info: Any) -> None:
        """Let SGLang make all ranks' tokens the same, and keep the agreed ones as the history."""
        self._stock.sampler._sync_token_ids_across_tp(tokens, info)
        self.slots.decoder.rewind(batch.slots, 1)
        self.slots.decoder.append(batch.slots, tokens)

    def _give_up(self, logits: Tensor) -> None:
        """A model's logits are as wide in every step, so this happens in the first or never."""
        self.slots.close("logits that are not as wide as the model's vocab_size")
        log.once("the stock sampler serves this model", f"its logits are {list(logits.shape)}")
