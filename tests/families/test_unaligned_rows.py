"""Contiguous rows that are not whole, aligned vectors: odd widths, offsets and row strides."""

from random import Random

import pytest
import torch
import torch.nn.functional as F

import jitops
from jitops.families.activation.api import gated_backward
from jitops.families.activation.kinds import ACTIVATIONS
from jitops.families.quant.api import dynamic_quant
from jitops.families.rmsnorm.api import rms_norm_backward

from support.numerics import assert_rounded, dtype_id, exact_norm, normal, poisoned
from support.quantised import assert_nearest_codes, assert_quantised, poisoned_outputs, same_bits

EPSILON, FP8 = 1e-5, torch.float8_e4m3fn
# Around each size of team, each number of vectors to a thread, and the widest rows that a block holds.
WIDTHS = [1, 2, 3, 6, 9, 16, 17, 18, 33, 34, 66, 100, 128, 130, 255, 258, 1001, 1024, 4097, 4100]
LONG_WIDTHS = [8191, 8194, 16383, 16386, 32766, 32769]
pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_id)


class Call:
    """Makes one call's tensors, amid NaNs. Each allocation ends with its tensor, for a memory checker."""

    def __init__(self, random, width, unit, dtype, device):
        self.random, self.width, self.unit, self.dtype, self.device = random, width, unit, dtype, device
        # More rows than multiprocessors take fewer threads each, and few activations take another kernel.
        many = max(140, 70000 // width) if device == "cuda" else max(2, 600 // width)
        self.rows = random.choice([1, many, many + 1])
        self.placed = []

    def place(self, values):
        *leading, width = values.shape
        offset, pitch = (least + self.unit * self.random.randrange(4) for least in (self.unit, width))
        storage = poisoned(
            offset + (values.numel() // width - 1) * pitch + width, dtype=values.dtype, device=self.device
        )
        layout = values.shape, (pitch, 1) if leading else (1,), offset
        self.placed.append((storage, layout))
        return storage.as_strided(*layout).copy_(values)

    def input(self, parts=1):
        return self.place(normal(self.rows, parts * self.width, dtype=self.dtype, device=self.device))

    def weight(self):
        return self.place(normal(self.width, dtype=self.dtype, device=self.device))

    def output(self, dtype=None):
        return self.place(poisoned(self.rows, self.width, dtype=dtype or self.dtype, device=self.device))

    def scales(self, group):
        return poisoned_outputs((self.rows, self.width), group, FP8, self.device)[1]

    def assert_only_tensors_changed(self):
        for storage, layout in self.placed:
            outside = storage.float().clone()
            outside.as_strided(*layout).fill_(torch.nan)
            assert outside.isnan().all()


@pytest.fixture
def calls(request, dtype, device):
    def each():
        random = Random(f"{request.node.originalname} {dtype}")
        # The cpu archs are slow, so there each test takes only one long width.
        for width in WIDTHS + (LONG_WIDTHS if device == "cuda" else random.sample(LONG_WIDTHS, 1)):
            for unit in (1,) if width % 2 else (1, 2):
                yield (call := Call(random, width, unit, dtype, device))
                call.assert_only_tensors_changed()

    return each()


def test_norms(calls):
    for call in calls:
        x, residual, weight, out = call.input(), call.input(), call.weight(), call.output()
        jitops.rmsnorm(out, x, weight, EPSILON)
        assert_rounded(out, exact_norm(x, weight, EPSILON))
        total, rounded = x.double() + residual.double(), x + residual
        out, residual_out = call.random.choice([(x, residual), (call.output(), call.output())])
        jitops.rmsnorm2d_fwd_with_add(out, x, residual, residual_out, weight, EPSILON)
        assert_rounded(out, exact_norm(total, weight, EPSILON))
        assert torch.equal(residual_out, rounded)


def test_equal_rows_get_equal_bits_wherever_they_lie(dtype, device):
    for width in (99, 130, 4097, 4100):
        x, grad, weight = normal(3, 1, width, dtype=dtype, device=device).repeat(1, 9, 1)
        weight = weight[0]
        for result in (
            jitops.rms_norm(x, weight, EPSILON),
            rms_norm_backward(grad, x, weight, EPSILON, 0)[0],
        ):
            assert same_bits(result, result[:1].expand_as(result))


def test_the_norms_gradients(calls):
    for call in calls:
        grad, x, weight = call.input(), call.input(), call.weight()
        grad_x, grad_weight, _ = rms_norm_backward(grad, x, weight, EPSILON, 0)
        r = (x.double().square().mean(-1, keepdim=True) + EPSILON).rsqrt()
        unit, weighted = x * r, grad.double() * weight
        exact = r * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        magnitude = r * (weighted.abs() + unit.abs() * (weighted * unit).abs().mean(-1, keepdim=True))
        assert_rounded(grad_x, exact, magnitude)
        assert_rounded(grad_weight, (grad * unit).sum(0), (grad * unit).abs().sum(0))


def test_quantising_norms(calls):
    for call in calls:
        x, residual, weight, codes = call.input(), call.input(), call.weight(), call.output(FP8)
        scales = call.scales(group := call.random.choice([0, 0, 8, 32, 128, 256]))
        exact, rounded = x.double(), x + residual
        if call.random.random() < 0.5:
            jitops.rmsnorm_quant(codes, x, scales, weight, EPSILON, group)
        else:
            exact = exact + residual
            jitops.add_rmsnorm_quant(codes, x, residual, residual, scales, weight, EPSILON, group)
            assert torch.equal(residual, rounded)
        assert_quantised(codes, scales, exact_norm(exact, weight, EPSILON), group)


def test_quantisation(calls):
    for call in calls:
        x = call.input()
        for group in (0, call.random.choice([8, 32, 128, 256])):
            codes, scales = call.output(FP8), call.scales(group)
            dynamic_quant(codes, x, scales, group, False, 0, None, None, 1)
            assert_quantised(codes, scales, x.double(), group)
        # Contiguous tensors are taken as one row.
        for input, codes in ((x, call.output(FP8)), (x.contiguous(), call.output(FP8).contiguous())):
            jitops.dynamic_per_tensor_quant(codes, input, scale := x.new_empty(1, dtype=torch.float32))
            torch.testing.assert_close(scale[0], x.abs().max().float() / 448, rtol=1e-6, atol=0)
            assert_nearest_codes(codes, x.double() / scale)


def test_quantised_activations(calls):
    functions = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
    for call in calls:
        name, group = call.random.choice(list(functions)), call.random.choice([32, 128])
        # Far below 0, a gate's weight has an error that is small beside 1, not beside itself.
        x, codes, scales = call.input(2).clamp_(min=-1), call.output(FP8), call.scales(group)
        dynamic_quant(codes, x, scales, group, False, ACTIVATIONS[name], None, None, 1)
        gate, up = x.double().chunk(2, -1)
        assert_quantised(codes, scales, functions[name](gate) * up, group)


def test_activations_and_their_gradients(calls):
    for call in calls:
        x, grad, out = call.input(2), call.input(), call.output()
        gate, up = x.double().chunk(2, -1)
        jitops.silu_and_mul(out, x)
        assert_rounded(out, F.silu(gate) * up, (gate * up).abs())
        packed = gated_backward(grad, x, None, ACTIVATIONS["silu"], 0.0)[0].chunk(2, -1)
        apart = gated_backward(
            *(each.contiguous() for each in (grad, *x.chunk(2, -1))), ACTIVATIONS["silu"], 0.0
        )
        for grad_gate, grad_up in (packed, apart):
            exact = torch.ops.aten.silu_backward(grad * up, gate)
            assert_rounded(grad_gate, exact, (grad * up).abs() * (1 + gate.abs()))
            assert_rounded(grad_up, grad * F.silu(gate), (grad * gate).abs())
