"""`save` exports some graphs, and `run` holds those against eager calls. Both print the ops' schemas."""

import json
import sys

import jitops.ops.attention
import jitops.ops.gdr
import jitops.ops.proj_rope
import jitops.ops.quant
import jitops.ops.rmsnorm_quant
import jitops.ops.rope
import torch

import jitops


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def attend_and_differentiate(q, k, v):
    out, lse = jitops.flash_attn_func(q, k, v, causal=True, return_lse=True)
    return out, *jitops.flash_attn_backward(q, q, k, v, out, lse, causal=True)


def attend_into(q, offsets):
    return jitops.flash_attn_varlen_func(q, q, q, offsets, offsets, 9, 9, out=torch.empty_like(q))


torch.manual_seed(0)
x, weight = normal(32, 128), normal(128)
CALLS = {
    "norm": (lambda x, weight: jitops.rms_norm(x, weight, 1e-6), x, weight),
    "norm_backward": (lambda x, w: torch.ops.jitops.rms_norm_backward(x, x, w, 1e-6, 0)[:2], x, weight),
    "norm_quant": (lambda x, weight: jitops.fused_rms_fp8_group_quant(x, weight, 1e-6)[0], x, weight),
    "quant": (jitops.per_token_quant_hip, x),
    "mxfp8": (lambda x: jitops.dequantize_mxfp8(*jitops.quantize_mxfp8(x)), x),
    "rope": (jitops.apply_rotary_pos_emb, normal(5, 2, 3, 64), normal(5, 1, 1, 64, dtype=torch.float32)),
    "attention": (attend_and_differentiate, normal(1, 20, 4, 64), normal(1, 20, 1, 64), normal(1, 20, 1, 64)),
    "varlen": (attend_into, normal(12, 2, 64), torch.tensor([0, 3, 12], dtype=torch.int32)),
}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def as_floats(results):
    return [tensor.float() for tensor in (results if isinstance(results, tuple | list) else [results])]


for name, (function, *arguments) in CALLS.items():
    if sys.argv[1] == "save":
        torch.export.save(torch.export.export(Calling(function), tuple(arguments)), f"{name}.pt2")
    else:
        loaded, eager = torch.export.load(f"{name}.pt2").module()(*arguments), function(*arguments)
        # The parts of dk and dv are summed in another way.
        tolerance = {"rtol": 2**-6, "atol": 2**-6} if name == "attention" else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(as_floats(loaded), as_floats(eager), **tolerance)
print(json.dumps({name: str(getattr(torch.ops.jitops, name).default._schema) for name in torch.ops.jitops}))
