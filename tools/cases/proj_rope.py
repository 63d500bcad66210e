from functools import partial

import torch
from kernel_timing import Case
from torch import Tensor

import jitops
from cases import activations, compiled, normal, over
from jitops.families.proj_rope import reference_mxfp8 as mxfp8

DEPTH, HEADS, HEAD_DIM = 1536, 128, 192
# Of each element of the product: a code and 1/32 of a scale, twice.
OUTPUT_BYTES = 2 + 2 / 32


def epilogue_in_torch(product: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    values = product.float()
    a, b = values[..., 128::2], values[..., 129::2]
    (cos0, cos1), (sin0, sin1) = (table.float()[:, None].chunk(2, -1) for table in (cos, sin))
    values = torch.cat([values[..., :128], a * cos0 - b * sin0, b * cos1 + a * sin1], -1)
    return *mxfp8.quantize_mxfp8(values, 2), *mxfp8.quantize_mxfp8(values, 0)


def projection(tokens: int, w_out_in: bool, quantised: bool) -> Case:
    def make_inputs() -> tuple[Tensor, ...]:
        shape = (HEADS * HEAD_DIM, DEPTH)
        x, w = normal(tokens, DEPTH), normal(*(shape if w_out_in else shape[::-1]))
        if not quantised:
            return x, w, *activations(2, tokens, 64)
        (x, x_scale), (w, w_scale) = jitops.quantize_mxfp8(x), jitops.quantize_mxfp8(w, int(w_out_in))
        return x, w, *activations(2, tokens, 64), x_scale, w_scale

    def product(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor, *scales: Tensor) -> Tensor:
        if scales:
            x, w = jitops.dequantize_mxfp8(x, scales[0]), jitops.dequantize_mxfp8(w, scales[1], int(w_out_in))
        return (x @ (w.T if w_out_in else w)).view(tokens, HEADS, HEAD_DIM)

    in_torch = compiled(epilogue_in_torch)
    contenders = {
        "jitops": partial(jitops.gemm_proj_rope_mxfp8, w_out_in=w_out_in),
        "jitops with fma": partial(jitops.gemm_proj_rope_mxfp8, w_out_in=w_out_in, rounding="fma"),
        "matmul alone": product,
        "matmul + rope_mxfp8": lambda *inputs: jitops.rope_mxfp8(product(*inputs), *inputs[2:4]),
        "matmul + torch.compile": lambda *inputs: in_torch(product(*inputs), *inputs[2:4]),
    }
    read = (tokens + HEADS * HEAD_DIM) * DEPTH * (1 + 1 / 32 if quantised else 2)
    name = f"projection T={tokens} {'mxfp8' if quantised else 'bf16'}{'' if w_out_in else ', w transposed'}"
    moved = int(read + tokens * HEADS * HEAD_DIM * OUTPUT_BYTES)
    return Case(name, moved, make_inputs, contenders, least_calls=32 * 8192 // tokens)


def epilogue(tokens: int) -> Case:
    contenders = {
        "jitops": jitops.rope_mxfp8,
        "jitops with fma": partial(jitops.rope_mxfp8, rounding="fma"),
        "torch.compile": compiled(epilogue_in_torch),
    }
    return Case(
        f"rope_mxfp8 T={tokens}",
        int(tokens * HEADS * HEAD_DIM * (2 + OUTPUT_BYTES)),
        lambda: (normal(tokens, HEADS, HEAD_DIM), *activations(2, tokens, 64)),
        contenders,
    )


def conversion(name: str, dim: int) -> Case:
    rows, width = 16384, 8192

    def make_inputs() -> tuple[Tensor, ...]:
        values = normal(rows, width)
        return (values,) if name == "quantize_mxfp8" else jitops.quantize_mxfp8(values, dim)

    contenders = {
        "jitops": partial(getattr(jitops, name), dim=dim),
        "torch.compile": compiled(lambda *inputs: getattr(mxfp8, name)(*inputs, dim)),
    }
    return Case(f"{name} {rows}x{width}, dim {dim}", rows * width * 97 // 32, make_inputs, contenders)


GROUPS = {
    "proj_rope": over(
        [
            (8192, True, False),
            (8192, False, False),
            (8192, True, True),
            (2048, True, False),
            (2048, True, True),
        ],
        projection,
    ),
    "rope_mxfp8": over([(8192,), (2048,)], epilogue),
    "mxfp8": over(
        [(name, dim) for name in ("quantize_mxfp8", "dequantize_mxfp8") for dim in (1, 0)], conversion
    ),
}
