"""Each of CUDA's intrinsics against Python's arithmetic. A table of expressions becomes one kernel."""

import math
import random
import struct
from fractions import Fraction

import numpy as np
import pytest
import torch

import jitops

from support import SLOW_GPU_ARCHS

THREADS = 120  # so the last warp is short
BYTES = range(0, 32, 8)
ROUNDINGS = {"rn": round, "rz": math.trunc, "ru": math.ceil, "rd": math.floor}

# The bits of precision, and the exponents of the smallest subnormal and of infinity.
FORMATS = {"float": (24, -149, 128), "half": (11, -24, 16), "bfloat16": (8, -133, 128)}


def rounded(exact, to="float", how=round):
    precision, lowest, highest = FORMATS[to]
    step = Fraction(2) ** max(math.frexp(exact)[1] - precision, lowest)
    result = float(how(Fraction(exact) / step) * step)
    return result if abs(result) < 2**highest else math.copysign(math.inf, result)


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def bits_of(x):
    return struct.unpack("I", struct.pack("f", x))[0]


# Of floats x, y and z, or of unsigned a, b and c. `wide` is a and b as 64 bits.
OF_FLOATS = {
    "__fadd_rn(x, y)": lambda x, y, z: rounded(x + y),
    "__fsub_rn(x, y)": lambda x, y, z: rounded(x - y),
    "__fmul_rn(x, y)": lambda x, y, z: rounded(x * y),
    "__fdiv_rn(x, y)": lambda x, y, z: rounded(x / y),
    "__frcp_rn(x)": lambda x, y, z: rounded(1 / x),
    "__fmaf_rn(x, y, z)": lambda x, y, z: rounded(x * y + z),
    "__dmul_rn(__dadd_rn(x, y), z)": lambda x, y, z: (x + y) * z,
    "__double2float_rn(x / 3.0)": lambda x, y, z: rounded(x / 3),
    "__saturatef(x)": lambda x, y, z: min(max(x, 0), 1),
    "min(x, y) + 100.0 * max(x, double(z))": lambda x, y, z: min(x, y) + 100 * max(x, z),
    "double(min(x, NAN)) + max(NAN, y)": lambda x, y, z: x + y,
    "__float_as_uint(x)": lambda x, y, z: bits_of(x),
    "__uint_as_float(__float_as_int(x) ^ 1u << 31)": lambda x, y, z: -x,
    "__hiloint2double(__double2hiint(x / 3.0), __double2loint(x / 3.0))": lambda x, y, z: x / 3,
    "__longlong_as_double(__double_as_longlong(x) + 1)": lambda x, y, z: math.nextafter(x, 2 * x),
}
for suffix, how in ROUNDINGS.items():
    for name in ("uint", "ll", "ull"):
        OF_FLOATS[f"__float2{name}_{suffix}(fabsf(x))"] = lambda x, y, z, how=how: how(abs(x))
    OF_FLOATS[f"__float2int_{suffix}(x)"] = lambda x, y, z, how=how: how(x)
    OF_FLOATS[f"__double2ll_{suffix}(x * 1e9)"] = lambda x, y, z, how=how: how(x * 1e9)
    OF_FLOATS[f"__half2float(__float2half_{suffix}(x))"] = lambda x, y, z, how=how: rounded(x, "half", how)
# HIP leaves these undefined.
SATURATING = {
    "__float2int_rn(x * 1073741824.0f)": lambda x, y, z: min(max(round(x * 2**30), -(2**31)), 2**31 - 1),
    "__float2uint_rz(x * 1073741824.0f)": lambda x, y, z: min(max(int(x * 2**30), 0), 2**32 - 1),
    "__float2int_rn(x * NAN)": lambda x, y, z: 0,
}
APPROXIMATE = {
    "rsqrtf(fabsf(x))": lambda x, y, z: abs(x) ** -0.5,
    "rsqrt(fabs(double(x)))": lambda x, y, z: abs(x) ** -0.5,
    "__frsqrt_rn(fabsf(x))": lambda x, y, z: abs(x) ** -0.5,
    "__fsqrt_rn(fabsf(x))": lambda x, y, z: abs(x) ** 0.5,
    "rcbrtf(fabsf(x))": lambda x, y, z: abs(x) ** (-1 / 3),
    "__fdividef(x, y)": lambda x, y, z: x / y,
    "__expf(x)": lambda x, y, z: math.exp(x),
    "__exp10f(x / 4)": lambda x, y, z: 10 ** (x / 4),
    "__logf(fabsf(x))": lambda x, y, z: math.log(abs(x)),
    "__log2f(fabsf(x))": lambda x, y, z: math.log2(abs(x)),
    "__log10f(fabsf(x))": lambda x, y, z: math.log10(abs(x)),
    "__powf(fabsf(x), y / 8)": lambda x, y, z: abs(x) ** (y / 8),
    "__sinf(x / 4) + 3 * __cosf(y / 4)": lambda x, y, z: math.sin(x / 4) + 3 * math.cos(y / 4),
    "__tanf(x / 16)": lambda x, y, z: math.tan(x / 16),
    "(__sincosf(x / 4, &y, &z), y + 3 * z)": lambda x, y, z: math.sin(x / 4) + 3 * math.cos(x / 4),
    "(sincospif(x, &y, &z), y + 3 * z)": lambda x, y, z: math.sin(x * math.pi) + 3 * math.cos(x * math.pi),
    "normcdff(x)": lambda x, y, z: math.erfc(-x / 2**0.5) / 2,
}
OF_INTEGERS = {
    "__popc(a) + 100 * __popcll(wide)": lambda a, b, c: 101 * a.bit_count() + 100 * b.bit_count(),
    "__clz(a)": lambda a, b, c: 32 - a.bit_length(),
    "__clzll(wide)": lambda a, b, c: 64 - (b << 32 | a).bit_length(),
    "__ffs(a)": lambda a, b, c: (a & -a).bit_length(),
    "__ffsll(wide << 32)": lambda a, b, c: ((a & -a) << 32).bit_length(),
    "__brev(a)": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "__brevll(wide) >> 16": lambda a, b, c: int(f"{b:032b}{a:032b}"[::-1], 2) >> 16,
    "__mulhi(a, b)": lambda a, b, c: signed(a) * signed(b) >> 32,
    "__umulhi(a, b)": lambda a, b, c: a * b >> 32,
    "__umul64hi(wide, c)": lambda a, b, c: (b << 32 | a) * c >> 64,
    "__mul64hi(wide, c)": lambda a, b, c: signed(b << 32 | a, 64) * c >> 64,
    "__mul24(a, b)": lambda a, b, c: signed(signed(a, 24) * signed(b, 24)),
    "__umul24(a, b)": lambda a, b, c: a % 2**24 * (b % 2**24) % 2**32,
    "__sad(a / 2, b / 2, c)": lambda a, b, c: (abs(a // 2 - b // 2) + c) % 2**32,
    "__usad(a, b, c)": lambda a, b, c: (abs(a - b) + c) % 2**32,
    "__funnelshift_l(a, b, c)": lambda a, b, c: ((b << 32 | a) << c % 32 >> 32) % 2**32,
    "__funnelshift_r(a, b, c)": lambda a, b, c: ((b << 32 | a) >> c % 32) % 2**32,
    "__byte_perm(a, b, 0x1704)": lambda a, b, c: (
        b & 255 | (a & 255) << 8 | b >> 24 << 16 | (a >> 8 & 255) << 24
    ),
    "min(int(a), int(b)) + 2.0 * max(a, b)": lambda a, b, c: min(signed(a), signed(b)) + 2 * max(a, b),
    "__int2float_rn(a)": lambda a, b, c: rounded(signed(a)),
    "__uint2float_rn(a)": lambda a, b, c: rounded(a),
    "(__stcs(own, a), __ldcs(own))": lambda a, b, c: a,
    "(__stcg(own, b), __ldcg(own))": lambda a, b, c: b,
    "__dp4a(a, b, c)": lambda a, b, c: (c + sum((a >> n & 255) * (b >> n & 255) for n in BYTES)) % 2**32,
    "__dp4a(int(a), int(b), 7)": lambda a, b, c: (
        7 + sum(signed(a >> n, 8) * signed(b >> n, 8) for n in BYTES)
    ),
}
for call, result in {
    "Add(own, b)": lambda a, b, c: (a + b) % 2**32,
    "Sub(own, b)": lambda a, b, c: (a - b) % 2**32,
    "Exch(own, b)": lambda a, b, c: b,
    "Min(own, b)": lambda a, b, c: min(a, b),
    "Max(own, b)": lambda a, b, c: max(a, b),
    "And(own, b)": lambda a, b, c: a & b,
    "Or(own, b)": lambda a, b, c: a | b,
    "Xor_system(own, b)": lambda a, b, c: a ^ b,
    "Inc(own, b)": lambda a, b, c: 0 if a >= b else a + 1,
    "Dec(own, b)": lambda a, b, c: b if a == 0 or a > b else a - 1,
    "CAS(own, a & ~1, c)": lambda a, b, c: a if a % 2 else c,
}.items():
    OF_INTEGERS[f"(*own = a, atomic{call} == a ? double(*own) : -1.0)"] = result

# Of 16-bit p, q and r, with the pairs pq, qr and rp. Results are rounded to that type.
OF_NARROW = {
    "p + q": lambda p, q, r: p + q,
    "__hsub(p, q)": lambda p, q, r: p - q,
    "(p++, p)": lambda p, q, r: p + 1,
    "p *= q": lambda p, q, r: p * q,
    "-__habs(p)": lambda p, q, r: -abs(p),
    "__hfma(p, q, r)": lambda p, q, r: p * q + r,
    "__hmax(p, __hmin(q, r))": lambda p, q, r: max(p, min(q, r)),
    "hfloor(p) + hceil(q)": lambda p, q, r: math.floor(p) + math.ceil(q),
    "hrint(p) + htrunc(q)": lambda p, q, r: round(p) + math.trunc(q),
    "p < q ? p : r": lambda p, q, r: p if p < q else r,
    "__hge(p, q) && p != r && !__hisnan(p) ? p : r": lambda p, q, r: p if p >= q else r,
    "(pq * qr).y": lambda p, q, r: q * r,
    "__hadd2(pq, __lowhigh2highlow(qr)).x": lambda p, q, r: p + r,
    "__high2float(__hfma2(pq, qr, rp))": lambda p, q, r: q * r + p,
    "__low2float(__hmax2(pq, __hneg2(qr)))": lambda p, q, r: max(p, -q),
    "__hlt2(pq, qr).y": lambda p, q, r: int(q < r),
    "__hbgt2(pq, qr) ? p : r": lambda p, q, r: p if p > q > r else r,
}
# These are within one unit in the last place.
NEARLY_NARROW = {
    "p / q": lambda p, q, r: p / q,
    "h2tanh(pq).y": lambda p, q, r: math.tanh(q),
    "hexp(p)": lambda p, q, r: math.exp(p),
    "hlog2(__habs(p))": lambda p, q, r: math.log2(abs(p)),
    "h2rsqrt(__habs2(pq)).y": lambda p, q, r: abs(q) ** -0.5,
    "h2sqrt(__habs2(pq)).x": lambda p, q, r: abs(p) ** 0.5,
}


def segment(lane, width):
    return range(lane - lane % width, lane - lane % width + width)


def mask_of(lanes):
    return sum(1 << lane for lane in lanes)


# Of v, which has the `a` of each lane that takes part, and of the caller's lane. None is undefined.
OF_WARPS = {
    "__shfl_sync(mask, a, lane + 37)": lambda v, lane: v.get((lane + 5) % 32),
    "__shfl_sync(mask, a, 11, 8)": lambda v, lane: v.get(segment(lane, 8)[3]),
    "__shfl_up_sync(mask, a, 3)": lambda v, lane: v.get(lane - 3 if lane >= 3 else lane),
    "__shfl_up_sync(mask, a, 3, 8)": lambda v, lane: v.get(lane - 3 if lane % 8 >= 3 else lane),
    "__shfl_down_sync(mask, double(a), 5)": lambda v, lane: v.get(lane + 5 if lane < 27 else lane),
    "__shfl_down_sync(mask, a, 5, 16)": lambda v, lane: v.get(lane + 5 if lane % 16 < 11 else lane),
    "__shfl_xor_sync(mask, wide << 32, 19) >> 32": lambda v, lane: v.get(lane ^ 19),
    "__shfl_xor_sync(mask, a, 9, 8)": lambda v, lane: v.get(lane ^ 9 if lane & 8 else lane),
    "float(__shfl_xor_sync(mask, half(lane), 1))": lambda v, lane: lane ^ 1 if lane ^ 1 in v else None,
    "float(__shfl_sync(mask, nv_bfloat16(lane), 6))": lambda v, lane: 6 if 6 in v else None,
    "__ballot_sync(mask, a & 2)": lambda v, lane: mask_of(other for other in v if v[other] & 2),
    "__any_sync(mask, a % 16 == 1)": lambda v, lane: any(a % 16 == 1 for a in v.values()),
    "__all_sync(mask, a % 16 != 1)": lambda v, lane: all(a % 16 != 1 for a in v.values()),
    "__match_any_sync(mask, a % 3)": lambda v, lane: mask_of(o for o in v if v[o] % 3 == v[lane] % 3),
    "__reduce_add_sync(mask, a)": lambda v, lane: sum(v.values()) % 2**32,
    "__reduce_min_sync(mask, int(a))": lambda v, lane: min(map(signed, v.values())),
    "__reduce_max_sync(mask, a)": lambda v, lane: max(v.values()),
    "__reduce_xor_sync(mask, a)": lambda v, lane: np.bitwise_xor.reduce([*v.values()]),
}
OF_BLOCKS = {
    "__syncthreads_count(a & 2)": lambda v: sum(a >> 1 & 1 for a in v),
    "!__syncthreads_and(a & 2) + 2 * !!__syncthreads_and(a | 2)": lambda v: 3,
    "!__syncthreads_or(0) + 2 * !!__syncthreads_or(i == 70)": lambda v: 3,
}
FLOATS, NARROW = {**OF_FLOATS, **SATURATING, **APPROXIMATE}, {**OF_NARROW, **NEARLY_NARROW}


def kernel(name, expressions, first, each=""):
    """It writes a row of `out` for each expression."""
    rows = (f"{{ {each} out[{row * THREADS} + i] = ({text}); }}" for row, text in enumerate(expressions))
    return f"""
        __global__ void {name}_kernel(double* out, const double* in, unsigned* scratch) {{
          const unsigned i = threadIdx.x, lane = i % 32;
          {first}
          {" ".join(rows)}
        }}
        void {name}(jitops::MutTensor out, jitops::Tensor in) {{
          auto* scratch = static_cast<unsigned*>(jitops::workspace({4 * THREADS}));
          jitops::launch({name}_kernel, {{1, {THREADS}}}, out.data<double>(), in.data<double>(), scratch);
        }}
        JITOPS_EXPORT({name});
    """


def narrow_kernel(name, one, pair):
    values = f"{one} p = in[3 * i], q = float(in[3 * i + 1]), r = __float2{name}(in[3 * i + 2]);"
    pairs = f"{pair} pq = __halves2{name}2(p, q), qr = make_{name}2(q, r), rp = __floats2{name}2_rn(r, p);"
    return kernel(f"of_{name}", [f"float({text})" for text in NARROW], "", values + pairs)


WORDS = "unsigned a = in[3 * i], b = in[3 * i + 1], c = in[3 * i + 2]; auto wide = 1ull * b << 32 | a;"
SOURCE = [
    "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n#include <jitops/gpu.h>\n",
    kernel("of_floats", FLOATS, "", "float x = in[3 * i], y = in[3 * i + 1], z = in[3 * i + 2];"),
    kernel("of_integers", OF_INTEGERS, f"{WORDS} unsigned* own = scratch + i;"),
    narrow_kernel("half", "half", "half2"),
    narrow_kernel("bfloat16", "nv_bfloat16", "nv_bfloat162"),
    kernel("of_warps", OF_WARPS, f"{WORDS} const unsigned mask = b; if (c) return;", "__syncwarp(mask);"),
    kernel("of_blocks", OF_BLOCKS, WORDS),
]
kernels = jitops.load_inline("intrinsics", "".join(SOURCE))


def evaluate(name, expressions, inputs, device):
    out = torch.full((len(expressions), THREADS), math.nan, dtype=torch.float64, device=device)
    getattr(kernels, name)(out, torch.tensor(inputs, dtype=torch.float64, device=device))
    return dict(zip(expressions, out.tolist(), strict=True))


def reals(kind):
    """Ties between whole numbers come first."""
    generator = random.Random(0)
    values = [[x + 0.5, 1.5, -2.5] for x in range(-4, 4)]
    values += [[generator.uniform(-8, 8) for _ in range(3)] for _ in range(THREADS - len(values))]
    return [[rounded(x, kind) for x in row] for row in values]


def words(generator):
    edges = [0, 0, 1, 2**31, 2**32 - 1]
    return [
        [generator.choice([*edges, *(generator.getrandbits(32) for _ in range(15))]) for _ in "abc"]
        for _ in range(THREADS)
    ]


def test_floats(device):
    inputs = reals("float")
    for text, results in evaluate("of_floats", FLOATS, inputs, device).items():
        expected = [FLOATS[text](*row) for row in inputs]
        if text in APPROXIMATE:
            assert results == pytest.approx(expected, rel=4e-6, abs=4e-6), text
        elif not (text in SATURATING and torch.version.hip and device == "cuda"):
            assert results == expected, text


def test_integers_and_atomics(device):
    inputs = words(random.Random(0))
    for text, results in evaluate("of_integers", OF_INTEGERS, inputs, device).items():
        assert results == [OF_INTEGERS[text](*row) for row in inputs], text


@pytest.mark.parametrize("kind", ["half", "bfloat16"])
def test_16_bit_floats(device, kind):
    inputs, (precision, lowest, _) = reals(kind), FORMATS[kind]
    # The product is a tie, which the smallest of addends must break.
    inputs[-2:] = [[1.5, 1 + 2 ** (1 - precision), sign * 2.0 ** max(lowest, -100)] for sign in (1, -1)]
    for text, results in evaluate(f"of_{kind}", NARROW, inputs, device).items():
        expected = [rounded(NARROW[text](*map(Fraction, row)), kind) for row in inputs]
        tolerance = 2 ** (1 - precision) if text in NEARLY_NARROW else 0
        assert results == pytest.approx(expected, rel=tolerance, abs=0), text


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", ["whole", "split", "exited"])
def test_warps(device, shape, seed):
    """Split, a warp is two groups with a mask each. Exited lanes stay in the others' masks."""
    generator = random.Random(seed)
    splits = [generator.getrandbits(32) if shape == "split" else 0 for _ in range(4)]
    inputs = []
    for i in range(THREADS):
        split = splits[i // 32]
        mask = split if split >> i % 32 & 1 else ~split % 2**32
        inputs.append([generator.getrandbits(32), mask, shape == "exited" and generator.random() < 0.3])
    for text, results in evaluate("of_warps", OF_WARPS, inputs, device).items():
        for i, (_, mask, exited) in enumerate(inputs):
            warp = enumerate(inputs[i - i % 32 :][:32])
            members = {lane: a for lane, (a, _, gone) in warp if mask >> lane & 1 and not gone}
            if not exited and (expected := OF_WARPS[text](members, i % 32)) is not None:
                assert results[i] == expected, (text, i)


def test_blocks(device):
    inputs = words(random.Random(1))
    for text, results in evaluate("of_blocks", OF_BLOCKS, inputs, device).items():
        assert results == [OF_BLOCKS[text]([row[0] for row in inputs])] * THREADS, text


@pytest.mark.parametrize("arch", SLOW_GPU_ARCHS)
def test_it_compiles_for_gpus(arch):
    assert b"of_warps_kernel" in kernels.build(arch).read_bytes()
