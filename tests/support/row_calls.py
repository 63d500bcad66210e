"""A call of each kind of entry point but attention's, for a batch of any size.

A call takes `n`, which it passes each of its scalars through, and returns all that it wrote.
"""

import numpy as np
import torch

import jitops
from jitops.families.rope.vllm import (
    rope_cached_thd_positions_2c_fwd,
    rope_cached_thd_positions_offsets_2c_fwd_inplace,
)

from support.quantised import same_bits

BF16, FP8, FP32 = torch.bfloat16, torch.float8_e4m3fn, torch.float32
CALLS = {}


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def indices(*shape):
    return torch.randint(4, shape, dtype=torch.int32)


def taking(make_inputs):
    def register(call):
        CALLS[call.__name__] = call, make_inputs
        return call

    return register


def inputs_of(name, batch, device="cpu"):
    torch.manual_seed(batch)
    return tuple(tensor.to(device) for tensor in CALLS[name][1](batch))


def run(name, *tensors, scalar=lambda value: value):
    return CALLS[name][0](scalar, *tensors)


def assert_same(actual, expected):
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    assert all(a.numel() == 0 or same_bits(a, b) for a, b in zip(actual, expected, strict=True))


def _as_wide_numpy(value):
    return {bool: np.int64, int: np.int64, float: np.float64}[type(value)](value)


def _as_narrow_numpy(value):
    return np.float32(value) if isinstance(value, float) else np.min_scalar_type(int(value)).type(value)


def check_empty_batch_and_numpy_scalars(name):
    inputs = inputs_of(name, 3)
    expected = run(name, *inputs)
    for scalar in (_as_wide_numpy, _as_narrow_numpy):
        assert_same(run(name, *inputs, scalar=scalar), expected)
    results = zip(run(name, *inputs_of(name, 0)), run(name, *inputs_of(name, 1)), expected, strict=True)
    for empty, one, three in results:
        assert list(empty.shape) == [a if a == b else 0 for a, b in zip(one.shape, three.shape, strict=True)]


def rows(batch):
    return normal(batch, 256), normal(256)


def sequences(batch):
    return normal(2, batch, 256), normal(256)


@taking(sequences)
def norm(n, x, weight):
    return [jitops.rms_norm(x, weight, n(0.5), n(1))]


@taking(rows)
def add_norm(n, x, weight):
    out, total = torch.empty_like(x), torch.empty_like(x)
    jitops.rmsnorm2d_fwd_with_add(out, x, x, total, weight, n(0.5), n(True), n(0))
    return [out, total]


@taking(rows)
def add_norm_quant(n, x, weight):
    out, total = torch.empty_like(x, dtype=FP8), torch.empty_like(x)
    scales = x.new_empty(x.shape[0], 2, dtype=FP32)
    jitops.rmsnorm2d_fwd_with_add_dynamicquant(
        out, x, x, total, scales, weight, n(0.5), n(0), n(128), n(True)
    )
    return [out, total, scales]


@taking(rows)
def group_norm_quant(n, x, weight):
    quantised, *rest = jitops.fused_rms_fp8_group_quant(
        x, weight, n(0.5), x, weight, n(0.25), n(64), FP8, x, n(True), n(True), n(True)
    )
    return [*quantised, *rest]


@taking(sequences)
def group_norm_quant_of_sequences(n, x, weight):
    return group_norm_quant(n, x, weight)


@taking(rows)
def other_norms(n, x, weight):
    codes, scales, out = (
        torch.empty_like(x, dtype=FP8),
        x.new_empty(x.shape[0], 4, dtype=FP32),
        torch.empty_like(x),
    )
    jitops.fused_qk_rmsnorm_group_quant(
        codes, scales, x, weight, n(0.5), None, out, None, x, weight, None, None, n(64), n(True), n(True)
    )
    scale = x.new_ones(1, dtype=FP32)
    return [
        codes,
        scales,
        out,
        *jitops.fused_add_rmsnorm_pad(x, weight, n(0.5), x, n(96)),
        *jitops.fused_rms_fp8_per_tensor_static_quant(
            x, weight, n(0.5), scale, x, weight, n(0.5), FP8, x, n(True), n(True)
        ),
    ]


@taking(rows)
def per_tensor(n, x, weight):
    codes, scale = jitops.per_tensor_quant_hip(x, None, FP8)
    return [codes, scale, jitops.per_tensor_quant_hip(x, scale * 2, FP8)[0]]


@taking(sequences)
def per_token_and_group(n, x, weight):
    return [
        *jitops.per_token_quant_hip(x, None, FP8),
        *jitops.per_group_quant_hip(x, None, FP8, n(64), n(True)),
        jitops.per_group_quant_hip(x, None, FP8, n(32), scale_type=jitops.dtypes.fp8_e8m0)[1].view(
            torch.uint8
        ),
    ]


@taking(lambda batch: (normal(batch, 256), torch.ones(1, dtype=torch.int32)))
def first_rows_as_groups(n, x, num_rows):
    out, scales = torch.zeros_like(x, dtype=FP8), x.new_zeros(x.shape[0], 2, dtype=FP32)
    jitops.dynamic_per_token_scaled_quant(out, x.view(-1, 128), scales, None, n(True), num_rows, n(2))
    return [out, scales]


@taking(rows)
def activation(n, x, weight):
    return [
        *jitops.act_mul_and_fp8_group_quant(x, "silu", n(64), FP8),
        jitops.gated_activation(x, limit=n(0.5)),
    ]


@taking(lambda batch: (normal(batch, 2, 2, 32), normal(batch, 1, 1, 32, dtype=FP32)))
def rope_by_step(n, x, freqs):
    flags, written = (n(0), n(False), n(True)), x.clone()
    jitops.rope_fwd_inplace(written, freqs, *flags)
    return [written, jitops.rope_bwd(x, freqs, *flags), *jitops.rope_2c_fwd(x, x, freqs, *flags, n(True))]


@taking(lambda batch: (normal(4, batch, 2, 32), normal(8, 16), indices(4, batch)))
def rope_by_position(n, x, table, positions):
    flags = n(1), n(True), n(False), n(True)
    return [jitops.rope_cached_positions_offsets_fwd(x, table, -table, positions, positions, *flags)]


@taking(lambda batch: (normal(batch, 4, 2, 32), normal(16, 1, 1, 32, dtype=FP32), indices(batch)))
def rope_with_context_parallelism(n, x, freqs, starts):
    return [jitops.apply_rotary_pos_emb(x, freqs, "bshd", starts, n(True), n(True), None, n(2), n(1))]


@taking(
    lambda batch: (
        normal(2 * batch, 2, 32),
        normal(8, 32, dtype=FP32),
        torch.arange(batch + 1) * 2,
        indices(batch),
    )
)
def rope_of_packed_sequences(n, x, freqs, cu_seqlens, starts):
    return [
        jitops.rope_thd_fwd(x, cu_seqlens, freqs, n(0), n(False), n(False)),
        jitops.apply_rotary_pos_emb(x, freqs, "thd", starts, cu_seqlens=cu_seqlens),
    ]


@taking(lambda batch: (normal(batch, 1, 544), normal(8, 32), indices(batch)))
def rope_of_vllm(n, x, table, positions):
    rotate, results = rope_cached_thd_positions_offsets_2c_fwd_inplace, []
    for style in (0, 2):
        results += rotate(x.clone(), -x, table, table, positions, None, n(style), n(True), n(False), n(False))
    return [
        *results,
        *rope_cached_thd_positions_2c_fwd(x, x, table, table, positions, n(1), n(True), n(False)),
    ]


@taking(lambda batch: (normal(batch, 6, 2, 32), normal(1, 6, 1, 16)))
def rope_of_images_and_packed_heads(n, x, table):
    return [
        jitops.rope_2d_fwd(x, table, -table, table, table, n(2), n(3), n(0), n(False), n(False)),
        *jitops.apply_fused_qkv_rotary_pos_emb(
            x.transpose(0, 1), table[0, :, 0, :8], table[0, :, 0, 8:], [n(16), n(8), n(8)]
        ),
    ]


def gdr_inputs(batch):
    per_row = normal(batch, 192, 1), normal(batch, 1), indices(batch)
    return *per_row, normal(1, dtype=FP32), normal(4, 1, 16, 64, 4, dtype=FP32)


@taking(gdr_inputs)
def gdr(n, qkv, gates, slots, a_log, state):
    state, scalars = state.clone(), [n(value) for value in (64, 64, 1, 1, 64, 1.5, 20.0, 0.25, True)]
    return [
        jitops.fused_split_gdr_update(qkv, a_log, gates, a_log.to(BF16), gates, state, slots, *scalars),
        state,
    ]


@taking(lambda batch: (normal(64 * batch, 64),))
def mxfp8(n, x):
    results = []
    for dim in (0, -1):
        quantised = jitops.quantize_mxfp8(x, n(dim))
        results += [*quantised, jitops.dequantize_mxfp8(*quantised, n(dim))]
    return results


@taking(lambda batch: (normal(128 * batch, 32), normal(192, 32), normal(128 * batch, 64)))
def projection(n, x, w, table):
    (x_codes, x_scale), (w_codes, w_scale) = jitops.quantize_mxfp8(x), jitops.quantize_mxfp8(w)
    return [
        *jitops.gemm_proj_rope_mxfp8(x, w, table, table, w_out_in=n(True), return_intermediates=n(True)),
        *jitops.gemm_proj_rope_mxfp8(x_codes, w_codes, table, table, x_scale, w_scale, n(True)),
    ]
