"""The torch back end, for any device. It makes the same draws as the kernels."""

import torch

# The MKL in torch's x86 wheels can give a function's first call only 12 good bits, if several
# threads make it at once (pytorch/pytorch#188792). A single number is left to one thread.
for _function in torch.exp, torch.log, torch.log2, torch.sqrt:
    for _dtype in torch.float32, torch.float64:
        _function(torch.ones(1, dtype=_dtype, device="cpu"))
