"""What makes a pass faster on a CPU."""

import ctypes
import platform
from typing import Any

import torch
from torch import Tensor

FEW_ROWS = 10


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the system, and faulting it in again slows a CPU pass."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for parameter, size in ((trim_threshold, 1 << 29), (top_pad, 1 << 26), (mmap_threshold, 1 << 25)):
            ctypes.CDLL(None).mallopt(parameter, size)


class FewRowsLinear(torch.nn.Linear):
    """On a CPU, a few rows multiply about twice as fast with the weight on the left. Decoding often has few."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        if not 1 < len(rows) <= FEW_ROWS:
            return super().forward(input)
        output = (self.weight @ rows.T).T.contiguous().view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def speed_up_few_rows(model: Any) -> None:
    for module in model.modules():
        unquantised = type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter
        if unquantised and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.__class__ = FewRowsLinear
