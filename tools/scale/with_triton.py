import torch
import triton
import triton.language as tl


@triton.jit
def _kernel(out, x, factor, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < count) * factor, i < count)


def scale(out: torch.Tensor, x: torch.Tensor, factor: float) -> None:
    _kernel[(triton.cdiv(x.numel(), 256),)](out, x, factor, x.numel(), 256)
