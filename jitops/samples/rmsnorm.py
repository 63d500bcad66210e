from torch import Tensor

from jitops.samples import FLOAT_DTYPES, Function, Random, Sample


def _norm(op: Function, random: Random) -> list[Tensor]:
    return [op(random.normal(64, 8192), random.normal(8192), 1e-6)]


def _add_norm(op: Function, random: Random) -> list[Tensor]:
    out, input, residual = (random.normal(33, 3584) for _ in range(3))
    op(out, input, residual, residual, random.normal(3584), 1e-6)
    return [out, residual]


SAMPLES = [
    *(Sample("rms_norm", dtype, _norm) for dtype in FLOAT_DTYPES),
    *(Sample("rmsnorm2d_fwd_with_add", dtype, _add_norm) for dtype in FLOAT_DTYPES),
]
