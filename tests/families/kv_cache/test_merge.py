import math
from random import Random

import pytest
import torch

import jitops
from jitops.families.kv_cache import reference

from support.kv_cache import BF16, FNUZ, FP8, FP32, assert_bits, every_dtype
from support.numerics import assert_rounded, normal, poisoned, random_view, replay_in_graph


@pytest.fixture(params=["kernel", "fallback"])
def merge(request):
    return jitops.merge_attn_states if request.param == "kernel" else reference.merge_attn_states


@every_dtype
def test_random_merges(merge, device, dtype):
    random = Random(4)
    for _ in range(50):
        shape = tokens, heads, _ = (
            random.choice([0, 1, 9]),
            random.choice([1, 5]),
            random.choice([1, 20, 64, 96, 300, 2112]),
        )
        parts = [random_view(random, shape, dtype, device) for _ in range(2)]
        lses = [
            random_view(random, (heads, tokens), FP32, device).mul_(random.choice([1, 60])) for _ in range(2)
        ]
        with_prefix = random.choice([None, random.randint(0, tokens)])
        kept = slice(with_prefix)
        for part, lse in zip(parts, lses, strict=True):
            is_empty = torch.rand(heads, tokens, device=device) < 0.2
            lse[:, kept].masked_fill_(is_empty[:, kept], random.choice([math.inf, -math.inf]))
            part[kept].masked_fill_(is_empty.T[kept, :, None], math.nan)

        masses = torch.stack(lses).double().exp().nan_to_num(posinf=0)
        masses[0, :, tokens if with_prefix is None else with_prefix :] = 0
        terms = torch.stack(parts).double().nan_to_num() * (masses / masses.sum(0)).nan_to_num().mT[..., None]
        output_dtype, scale = random.choice(
            [(dtype, None), (dtype, None), (FP32, None), (FP8, 0.25), (FNUZ, 0.25)]
        )
        magnitude = torch.stack(parts).double().nan_to_num().abs().sum(0) / (scale or 1)
        output, output_lse = (
            poisoned(*shape, dtype=output_dtype, device=device),
            poisoned(heads, tokens, dtype=FP32, device=device),
        )
        if output_dtype == dtype and random.random() < 0.5:
            output, output_lse = parts[1], lses[1]
        given_scale = scale and torch.tensor(scale, device=device)
        merge(
            output, parts[0][kept], lses[0][:, kept], parts[1], lses[1], output_lse, with_prefix, given_scale
        )
        if output_dtype == FNUZ:  # whose eps torch.finfo gives differently from one version to the next
            torch.testing.assert_close(output.double(), terms.sum(0) / scale, atol=2**-10, rtol=2**-4)
        else:
            assert_rounded(output, terms.sum(0) / (scale or 1), magnitude)
        torch.testing.assert_close(output_lse.double(), masses.sum(0).log(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("counts", "values", "expected"),
    [((2, 8), (1, 0), 0.2), ((0, 0), (math.nan, 5), 0), ((3, 0), (7, math.nan), 7)],
)
def test_parts_whose_keys_all_score_zero(merge, device, counts, values, expected):
    parts = [torch.full((1, 1, 16), value, dtype=FP32, device=device) for value in values]
    lses = [torch.full((1, 1), count, dtype=FP32, device=device).log() for count in (*counts, sum(counts))]
    merge(parts[0], parts[0], lses[0], parts[1], lses[1], lses[0])
    torch.testing.assert_close((parts[0], lses[0]), (torch.full_like(parts[0], expected), lses[2]))


def merged(parts, lses):
    output, lse = torch.empty_like(parts[0]), torch.empty_like(lses[0])
    jitops.merge_attn_states(output, parts[0], lses[0], parts[1], lses[1], lse)
    return output, lse


def test_compiled_and_in_a_graph(device):
    inputs = normal(2, 5, 3, 64, dtype=BF16, device=device), normal(2, 3, 5, dtype=FP32, device=device)
    results = [torch.compile(merged, fullgraph=True, backend="aot_eager")(*inputs)]
    if device == "cuda":
        result, graph = replay_in_graph(lambda: merged(*inputs))
        graph.replay()
        results.append(result)
    for result in results:
        for actual, expected in zip(result, merged(*inputs), strict=True):
            assert_bits(actual, expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("output", torch.zeros(5, 24, dtype=BF16)),
        ("output", torch.zeros(5, 3, 8).to(FP8)),
        ("prefix_output", torch.zeros(4, 3, 8, dtype=BF16)),
        ("prefix_output", torch.zeros(5, 3, 8)),
        ("prefix_lse", torch.zeros(5, 3)),
        ("suffix_lse", torch.zeros(3, 5, dtype=BF16)),
        ("output_lse", torch.zeros(3, 4)),
        ("prefill_tokens_with_context", -1),
        ("output_scale", torch.ones(2)),
    ],
)
def test_a_bad_argument_is_named(name, value):
    given = {key: torch.zeros(5, 3, 8, dtype=BF16) for key in ("output", "prefix_output", "suffix_output")}
    given |= {"prefix_lse": torch.zeros(3, 5), "suffix_lse": torch.zeros(3, 5), name: value}
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        jitops.merge_attn_states(**given)
