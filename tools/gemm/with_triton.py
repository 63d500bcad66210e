"""The guide's GEMM in Triton, with the same tiles to choose from."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(out, a, b, M, N, K, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    across = tl.cdiv(N, SIDE)
    rows = tl.program_id(0) // across * SIDE + tl.arange(0, SIDE)[:, None]
    columns = tl.program_id(0) % across * SIDE + tl.arange(0, SIDE)[None, :]
    sums = tl.zeros((SIDE, SIDE), tl.float32)
    for k in range(0, K, DEPTH):
        step = k + tl.arange(0, DEPTH)
        left = tl.load(a + rows * K + step[None, :], (rows < M) & (step[None, :] < K), 0.0)
        right = tl.load(b + columns * K + step[:, None], (columns < N) & (step[:, None] < K), 0.0)
        sums += tl.dot(left, right)
    tl.store(out + rows * N + columns, sums.to(out.dtype.element_ty), (rows < M) & (columns < N))


# The guide's kernel has a warp for each 16 rows.
configs = [
    triton.Config({"SIDE": side, "DEPTH": depth}, num_warps=side // 16)
    for side in (64, 32, 128)
    for depth in (64, 128)
]
tuned = triton.autotune(configs, key=["M", "N", "K"], cache_results=True)(kernel)


def gemm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """For contiguous matrices of fewer than 2^31 elements."""
    (m, k), n = a.shape, len(b)
    out = a.new_empty(m, n)
    tuned[lambda meta: (triton.cdiv(m, meta["SIDE"]) * triton.cdiv(n, meta["SIDE"]),)](out, a, b, m, n, k)
    return out
