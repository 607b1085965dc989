"""Somebody else's logits processor, with a key of its own in `extra_args`."""

from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor


class Favourite(LogitsProcessor):
    """Doubles one token's logit, which commutes with neither a bias nor a penalty."""

    def __init__(self, vllm_config, req_states):
        self.tokens = {}

    def add_request(self, req_idx, sampling_params):
        self.tokens[req_idx] = (sampling_params.extra_args or {}).get("favourite")
        return self.tokens[req_idx] is not None

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            if (token := self.tokens.get(slot)) is not None:
                logits[row, token] *= 2
        return logits
