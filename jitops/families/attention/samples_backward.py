from collections.abc import Callable
from functools import partial

from torch import Tensor

from jitops.families.attention.call import Call
from jitops.families.attention.reference import attention_forward
from jitops.families.attention.samples import CALLS
from jitops.families.sampling import Function, Random, Sample

MODULE, OPS, REFERENCE = "attention_bwd", "released", "reference_backward"


def _backward(make_call: Callable[[Random], Call], op: Function, random: Random) -> list[Tensor]:
    call = make_call(random)
    out, lse = attention_forward(*call)
    gradients = [random.normal(*tensor.shape) for tensor in call[:3]]
    op(*gradients, None, random.normal(*out.shape), None, out, lse, *call)
    return gradients


SAMPLES = [Sample("attention_backward", dtype, partial(_backward, call)) for dtype, call in CALLS.items()]
