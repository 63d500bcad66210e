import random
import warnings

import pytest
import torch

import jitops
from jitops.families.proj_rope import api as proj_rope
from jitops.families.proj_rope import reference

from support.mxfp8 import assert_quantized, assert_same_values, awkward, exact_dequantize, exact_quantize
from support.numerics import assert_rounded, nearest_float64, normal, replay_in_graph

roundings = pytest.mark.parametrize("rounding", ["fp32", "fma"])
layouts = pytest.mark.parametrize("w_out_in", [True, False], ids=["out_in", "in_out"])
GPU_PATHS = [pytest.param(path, marks=pytest.mark.gpu) for path in ("gpu_portable", "gpu_hopper")]
on_gpus_only = pytest.mark.parametrize("where", GPU_PATHS, indirect=True)
OUTPUTS = ("out_fp8_row", "out_scales_row", "out_fp8_col", "out_scales_col")


@pytest.fixture(params=["cpu", *GPU_PATHS])
def where(request, monkeypatch):
    """A device, on which the test takes one of the two paths."""
    if request.param == "cpu":
        return "cpu"
    if request.param == "gpu_portable":
        monkeypatch.setattr(proj_rope, "_is_hopper", lambda device: False)
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False)
    elif not proj_rope._is_hopper(torch.device("cuda")):
        pytest.skip("no Hopper GPU")
    return "cuda"


@pytest.fixture
def poison(monkeypatch):
    """Fills new outputs, which could otherwise reuse memory that holds the right answer."""
    new_outputs = proj_rope._new_outputs

    def poisoned(*arguments):
        return tuple(out.view(torch.uint8).fill_(0xA5).view(out.dtype) for out in new_outputs(*arguments))

    monkeypatch.setattr(proj_rope, "_new_outputs", poisoned)


def bf16(*shape, device):
    return normal(*shape, dtype=torch.bfloat16, device=device)


def tables(tokens, device):
    return bf16(tokens, 64, device=device), bf16(tokens, 64, device=device)


def problem(tokens, depth, heads, device):
    return (
        bf16(tokens, depth, device=device),
        bf16(heads * 192, depth, device=device),
        *tables(tokens, device),
    )


def laid_out(w, w_out_in):
    return w if w_out_in else w.T.contiguous()


def exact_rotation(post_gemm, cos, sin, rounding):
    def rounded(values):
        dtype = torch.float32 if rounding == "fp32" else torch.bfloat16
        return nearest_float64(values, dtype).where(values.isfinite(), values).to(dtype).double()

    def fused(product, addend):
        # An addend too small to show in float64 still breaks a tie.
        least = product.abs() * 2.0**-30
        tiny = (addend != 0) & (addend.abs() < least) & product.isfinite()
        return rounded(product + least.copysign(addend).where(tiny, addend))

    a, b = post_gemm[..., 128::2].double(), post_gemm[..., 129::2].double()
    (c0, c1), (s0, s1) = (table.double()[:, None].chunk(2, -1) for table in (cos, sin))
    first = rounded if rounding == "fp32" else lambda product: product
    halves = fused(first(a * c0), -rounded(b * s0)), fused(first(a * s1), rounded(b * c1))
    return torch.cat([post_gemm[..., :128].float(), *(half.float() for half in halves)], -1)


def assert_follows_from_post_gemm(result, cos, sin, rounding):
    *outputs, post_gemm, post_rope = result
    expected = exact_rotation(post_gemm, cos, sin, rounding)
    assert_same_values(post_rope, expected)
    assert_quantized(*outputs[:2], expected, 2)
    assert_quantized(*outputs[2:], expected, 0)


def assert_is_product(post_gemm, x, w):
    x, w = x.double(), w.double()
    assert post_gemm.dtype == torch.bfloat16
    assert_rounded(post_gemm.flatten(1), x @ w.T, x.abs() @ w.abs().T)


def assert_same_bytes(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))


@roundings
@pytest.mark.parametrize("ops", [jitops, reference], ids=["kernel", "reference"])
def test_the_epilogue_is_exact_on_awkward_values(ops, rounding, device, poison):
    post_gemm, (cos, sin) = awkward(256, 5, 192, device=device), tables(256, device)
    # These tokens' pairs are only moved, so that rotated blocks have maxima on boundaries too.
    cos[:96], sin[:96] = 1, 0
    result = ops.rope_mxfp8(post_gemm, cos, sin, rounding=rounding, return_intermediates=True)
    assert_follows_from_post_gemm(result, cos, sin, rounding)


@roundings
@layouts
@pytest.mark.parametrize("inputs", ["bf16", "mxfp8"])
def test_every_mode(inputs, w_out_in, rounding, where, poison):
    x, w, cos, sin = problem(384, 160, 3, where)
    operands, scales = (x, laid_out(w, w_out_in)), ()
    if inputs == "mxfp8":
        spread = (t * 2 ** torch.randint_like(t[:, ::32], -3, 4).repeat_interleave(32, 1) for t in (x, w))
        (x_codes, x_scale), (w_codes, w_scale) = (exact_quantize(t, 1) for t in spread)
        x, w = exact_dequantize(x_codes, x_scale, 1), exact_dequantize(w_codes, w_scale, 1)
        operands = [codes.view(torch.float8_e4m3fn) for codes in (x_codes, laid_out(w_codes, w_out_in))]
        scales = x_scale, laid_out(w_scale, w_out_in)
    arguments, options = (*operands, cos, sin, *scales), {"w_out_in": w_out_in, "rounding": rounding}
    result = jitops.gemm_proj_rope_mxfp8(*arguments, **options, return_intermediates=True)
    assert_is_product(result.post_gemm, x, w)
    assert_follows_from_post_gemm(result, cos, sin, rounding)
    assert_same_bytes(jitops.gemm_proj_rope_mxfp8(*arguments, **options), result[:4])


def check_shape(tokens, depth, heads, w_out_in, rounding, device):
    x, w, cos, sin = problem(tokens, depth, heads, device)
    result = jitops.gemm_proj_rope_mxfp8(
        x, laid_out(w, w_out_in), cos, sin, w_out_in=w_out_in, rounding=rounding, return_intermediates=True
    )
    assert result.post_gemm.shape == (tokens, heads, 192)
    assert_is_product(result.post_gemm, x, w)
    assert_follows_from_post_gemm(result, cos, sin, rounding)


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(seed, where, poison):
    choose = random.Random(seed)
    # On a GPU, enough tiles that each multiprocessor takes several.
    tiles, heads = (choose.randint(1, 2), choose.randint(1, 6))
    if where != "cpu":
        tiles, heads = choose.randint(1, 70), choose.randint(1, 20)
    depth = 8 * choose.choice([1, 5, 8, 9, 24, 41, 97])
    check_shape(128 * tiles, depth, heads, seed % 2 == 0, choose.choice(["fp32", "fma"]), where)


@pytest.mark.parametrize(("tokens", "heads"), [(0, 2), (128, 0)])
def test_empty(tokens, heads, where):
    check_shape(tokens, 64, heads, True, "fp32", where)


def awkward_problem(tokens, heads, device):
    """Each feature of the product is one of x's 192, times a power of two or zero."""
    x, (cos, sin) = awkward(tokens, 192, device=device), tables(tokens, device)
    # A value that is not finite spoils its whole token, so few tokens keep one.
    x[32:] = x[32:].nan_to_num(0, 0, 0)
    cos[: tokens // 2], sin[: tokens // 2] = 1, 0
    factors = torch.tensor([1, 0, 4, -(2.0**-20)], device=device).repeat(heads)[:heads]
    w = (factors[:, None, None] * torch.eye(192, device=device)).flatten(0, 1).bfloat16()
    return x, w, cos, sin


@roundings
def test_awkward_products(rounding, where, poison):
    x, w, cos, sin = awkward_problem(256, 4, where)
    result = jitops.gemm_proj_rope_mxfp8(x, w, cos, sin, rounding=rounding, return_intermediates=True)
    assert_follows_from_post_gemm(result, cos, sin, rounding)


@roundings
@pytest.mark.parametrize("make", ["random", "awkward"])
@on_gpus_only
def test_huge_problems_are_exact(make, rounding, where, poison):
    x, w, cos, sin = (
        problem(2176, 1536, 128, where) if make == "random" else awkward_problem(2176, 128, where)
    )
    result = jitops.gemm_proj_rope_mxfp8(x, w, cos, sin, rounding=rounding, return_intermediates=True)
    assert result.post_gemm.numel() > 5e7
    assert_follows_from_post_gemm(result, cos, sin, rounding)
    if make == "random":
        assert_is_product(result.post_gemm, x, w)
    else:
        blocks = result.post_rope.unflatten(-1, (-1, 32)).abs().amax(-1)
        assert (blocks == 0).any() and (blocks.frexp().mantissa == 448 / 512).any()
    assert_same_bytes(jitops.gemm_proj_rope_mxfp8(x, w, cos, sin, rounding=rounding), result[:4])


@on_gpus_only
def test_huge_offsets(where):
    x, w, cos, sin = problem(2**32 // (128 * 192) // 128 * 128 + 256, 8, 128, where)
    x, w = x.round(), w.round()
    whole = jitops.gemm_proj_rope_mxfp8(x, w, cos, sin)
    last = jitops.gemm_proj_rope_mxfp8(x[-128:], w, cos[-128:], sin[-128:])
    assert_same_bytes([output[-len(part) :] for output, part in zip(whole, last, strict=True)], last)


def test_fma_matches_the_unfused_chain(where):
    x, w, cos, sin = problem(128, 64, 3, where)
    # Whole numbers sum to the same in any order, and these need rounding to bfloat16.
    x, w = (8 * x).round(), (8 * w).round()
    product = (x @ w.T).view(128, 1, 3, 192)
    rotated = jitops.rope_cached_fwd(
        product, cos.view(128, 1, 1, 64), sin.view(128, 1, 1, 64), 2, False, True, rounding="fma"
    ).squeeze(1)
    chain = *jitops.quantize_mxfp8(rotated, -1), *jitops.quantize_mxfp8(rotated, 0)
    assert_same_bytes(jitops.gemm_proj_rope_mxfp8(x, w, cos, sin, rounding="fma"), chain)
    in_fp32 = jitops.gemm_proj_rope_mxfp8(x, w, cos, sin)
    assert not torch.equal(in_fp32.out_fp8_row.view(torch.uint8), chain[0].view(torch.uint8))


@pytest.mark.parametrize("extra", [(), ("post_gemm", "post_rope")])
def test_the_result_unpacks_and_is_indexed_by_name(extra):
    result = jitops.gemm_proj_rope_mxfp8(*problem(128, 8, 1, "cpu"), return_intermediates=bool(extra))
    for position, (name, field) in enumerate(zip(OUTPUTS + extra, result, strict=True)):
        assert field is result[name] is result[position] is getattr(result, name)
    with pytest.raises(KeyError, match="count"):
        result["count"]


@pytest.mark.parametrize("inputs", ["bf16", "mxfp8"])
def test_compiles_whole(inputs, where):
    key = "out_scales_col" if torch.__version__ >= "2.11" else 3  # 2.9's compiler sees only a plain tuple

    def project(x, w, cos, sin):
        scales = None, None
        if inputs == "mxfp8":
            (x, w), scales = zip(jitops.quantize_mxfp8(x), jitops.quantize_mxfp8(w), strict=True)
        result = jitops.gemm_proj_rope_mxfp8(x, w, cos, sin, *scales, return_intermediates=inputs == "bf16")
        return result, result[key], result[0]

    torch.compiler.reset()
    compiled = torch.compile(project, fullgraph=True, backend="aot_eager" if where == "cpu" else "inductor")
    for tokens in (128, 256, 384):
        arguments = problem(tokens, 64, 2, where)
        (actual, *picked), (expected, *_) = compiled(*arguments), project(*arguments)
        assert type(actual) is type(expected)
        assert_same_bytes([*actual, *picked], [*expected, expected[3], expected[0]])


def test_autocast_changes_nothing(where):
    arguments = problem(128, 64, 1, where)
    with torch.autocast(where, torch.float16):
        actual = jitops.gemm_proj_rope_mxfp8(*arguments)
    assert_same_bytes(actual, jitops.gemm_proj_rope_mxfp8(*arguments))


def test_meta_tensors_give_shapes():
    arguments = problem(128, 64, 1, "cpu")
    actual = jitops.gemm_proj_rope_mxfp8(*(x.to("meta") for x in arguments))
    expected = jitops.gemm_proj_rope_mxfp8(*arguments)
    assert [(x.is_meta, x.shape, x.dtype) for x in actual] == [(True, x.shape, x.dtype) for x in expected]


def test_a_parameter_is_accepted_but_gets_no_gradient(where):
    x, w, cos, sin = problem(128, 64, 1, where)
    result = jitops.gemm_proj_rope_mxfp8(x, torch.nn.Parameter(w), cos, sin, return_intermediates=True)
    with pytest.raises(NotImplementedError, match="has no backward"):
        result.post_rope.sum().backward()


@on_gpus_only
def test_graph_replay(where):
    x, *rest = problem(256, 128, 3, where)
    result, graph = replay_in_graph(lambda: jitops.gemm_proj_rope_mxfp8(x, *rest))
    x.normal_()
    graph.replay()
    assert_same_bytes(result, jitops.gemm_proj_rope_mxfp8(x, *rest))


@layouts
def test_the_fused_op_falls_back(w_out_in, monkeypatch):
    monkeypatch.setattr(proj_rope, "_is_hopper", lambda device: True)  # whose module has nothing for a CPU
    monkeypatch.setenv("JITOPS_FALLBACK", "1")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "jitops: proj_rope.* falls back")
        for tokens, heads in ((128, 2), (0, 2), (128, 0)):
            check_shape(tokens, 40, heads, w_out_in, "fma", "cpu")


@pytest.mark.parametrize("where", GPU_PATHS[1:], indirect=True)
def test_the_fused_kernel_refuses_a_misaligned_factor(where):
    x, *rest = problem(128, 64, 1, where)
    with pytest.raises(ValueError, match="x must start at a multiple of 16 bytes"):
        jitops.gemm_proj_rope_mxfp8(x.new_empty(x.numel() + 1)[1:].view(x.shape), *rest)


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


BF16 = {"x": zeros(128, 64), "w": zeros(192, 64), "cos": zeros(128, 64), "sin": zeros(128, 64)}
FP8 = {name: BF16[name].to(torch.float8_e4m3fn) for name in "xw"}
MXFP8 = {**FP8, "x_scale": zeros(128, 2, dtype=torch.uint8), "w_scale": zeros(192, 2, dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": zeros(160, 64)}, ValueError, "T must be a multiple of 128, and is 160"),
        ({"x": zeros(1, 128, 64)}, ValueError, r"x must be \[T, K\]"),
        ({"x": zeros(64, 128).T}, ValueError, "x must be contiguous"),
        ({"x": None}, TypeError, "x must be a torch.Tensor"),
        ({"w": zeros(128, 64)}, ValueError, r"w must be \[H \* 192, K\]"),
        ({"w": zeros(192, 32)}, ValueError, "for x's K = 64"),
        ({"w": zeros(192, 64).to("meta")}, ValueError, "on one device, but w is on meta"),
        ({"w_out_in": False}, ValueError, r"w_out_in=False, w must be \[K, H \* 192\]"),
        ({"x": zeros(128, 60), "w": zeros(192, 60)}, ValueError, "K must be a positive multiple of 8"),
        ({"x": zeros(128, 0), "w": zeros(192, 0)}, ValueError, "K must be a positive multiple of 8"),
        ({"w": FP8["w"]}, TypeError, "both be bfloat16 or both float8_e4m3fn"),
        ({name: BF16[name].half() for name in "xw"}, TypeError, "both be bfloat16 or both float8_e4m3fn"),
        ({"cos": zeros(256, 64)}, ValueError, r"cos must be \[T, 64\] = \[128, 64\]"),
        ({"sin": zeros(128, 32)}, ValueError, r"sin must be \[T, 64\]"),
        ({"sin": zeros(128, 64).float()}, TypeError, "sin must be torch.bfloat16"),
        ({"cos": zeros(8193)[1:].view(128, 64)}, ValueError, "cos must start at a multiple of 16 bytes"),
        ({"rounding": "native"}, ValueError, "rounding must be 'fp32' or 'fma'"),
        ({"w_scale": MXFP8["w_scale"]}, ValueError, "bfloat16 inputs take no x_scale or w_scale"),
        ({**MXFP8, "x_scale": None}, ValueError, "need both x_scale and w_scale"),
        ({**MXFP8, "x_scale": zeros(128, 2)}, TypeError, "x_scale must be uint8"),
        (
            {**MXFP8, "w_scale": MXFP8["w_scale"].T},
            ValueError,
            r"w_scale has shape \[2, 192\], but must have",
        ),
        ({**MXFP8, **{name: FP8[name][:, :48].contiguous() for name in "xw"}}, ValueError, "multiple of 32"),
    ],
)
def test_refusals_name_the_rule(changes, error, message):
    with pytest.raises(error, match=message):
        jitops.gemm_proj_rope_mxfp8(**{**BF16, **changes})


@pytest.mark.parametrize("shape", [(128, 192), (128, 2, 128)])
def test_the_epilogue_refuses_other_heads(shape):
    with pytest.raises(ValueError, match=r"post_gemm must be \[T, H, 192\]"):
        jitops.rope_mxfp8(zeros(*shape), BF16["cos"], BF16["sin"])
