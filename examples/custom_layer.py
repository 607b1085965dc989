"""A layer of your own: a green-list watermark (Kirchenbauer et al., 2023), and its detector."""

import argparse
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from decoding import SamplingParams, hf
from decoding.layers import BaseSamplingLayer


class WatermarkParams(SamplingParams):
    watermark_key: int | None = Field(default=None, ge=0, lt=2**31)
    watermark_strength: float = Field(default=2.0, allow_inf_nan=False)


def scramble(x: Tensor, salt: Tensor | int) -> Tensor:
    x = (x * 0x2C1B3C6D + salt) % 2**32
    return (x ^ x >> 16) * 0x297A2D39 % 2**32


def is_green(token: Tensor, previous: Tensor, key: Tensor | int) -> Tensor:
    """A quarter of the tokens are green. The previous token and the key decide which."""
    return scramble(token, scramble(scramble(previous, key), 0)) < 2**30


class GreenListLayer(BaseSamplingLayer):
    fields = {"key": torch.int32, "strength": torch.float32}
    cuda_file = "custom_layer.cuh"  # optional: the same edit, inside the fused step

    def pack(self, params: SamplingParams) -> dict[str, Any] | None:
        if isinstance(params, WatermarkParams) and params.watermark_key is not None:
            return {"key": params.watermark_key, "strength": params.watermark_strength}
        return None

    def edit(self, logits: Tensor, slots: Tensor) -> None:
        tokens = torch.arange(logits.shape[1], device=logits.device)
        green = is_green(tokens, self.last_tokens(slots, 1), self.state.key[slots, None])
        logits += green * self.state.strength[slots, None]


def z_score(tokens: list[int], key: int) -> float:
    """By how many standard deviations there are too many green tokens. Above 4 is a mark."""
    pairs = torch.tensor(tokens).unfold(0, 2, 1).unique(dim=0)  # repeats are no new evidence
    green, n = int(is_green(pairs[:, 1], pairs[:, 0], key).sum()), len(pairs)
    return float((green - n / 4) / (n * 3 / 16) ** 0.5)


def main(argv: list[str] | None = None) -> None:
    import common  # only the demonstration needs transformers

    parser = argparse.ArgumentParser(description=__doc__)
    common.add_model_flags(parser)
    args = parser.parse_args(argv)
    model, tokenizer = common.load_model(args.model, args.device, args.dtype)
    ids = torch.tensor([common.encode(tokenizer, "Tell me a story.")], device=model.device)
    usual = {"attention_mask": torch.ones_like(ids), "min_new_tokens": 100, "max_new_tokens": 100}
    for name, key in {"plain": None, "marked": 2024}.items():
        ours = {"params": WatermarkParams(watermark_key=key, seed=1), "layers": [GreenListLayer]}
        output = model.generate(ids, custom_generate=hf.generate, **usual, **ours)
        tokens = output[0, ids.shape[1] :].tolist()
        print(f"{name}: z = {z_score(tokens, 2024):.1f}\n{tokenizer.decode(tokens).strip()}\n")


if __name__ == "__main__":
    main()
