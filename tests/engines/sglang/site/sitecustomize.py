"""Lets every process of SGLang import torchvision, whose operators fail to load on a CPU build."""

import torch

for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
