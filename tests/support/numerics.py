"""Random inputs, poisoned outputs and comparisons in units of the last place."""

import torch

FLOAT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def dtype_id(value):
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def normal(*shape, dtype, device):
    return torch.randn(shape, device=device).to(dtype)


def poisoned(*shape, dtype, device):
    return torch.full(shape, -128 if dtype == torch.int8 else float("nan"), device=device).to(dtype)


def ulp(values, dtype):
    info = torch.finfo(dtype)
    return torch.exp2(torch.floor(torch.log2(values.abs().clamp(min=info.tiny)))) * info.eps


def nearest_float64(values, dtype):
    """Not `.to(dtype)`, which goes through fp32 and so rounds twice."""
    info = torch.finfo(dtype)
    binade = (values.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
    spacing = binade.clamp(min=info.tiny) * info.eps
    return (values / spacing).round() * spacing


def assert_rounded(actual, exact, magnitude=None, fp32_ulps=16):
    """`actual` is the float64 `exact` rounded once, after fp32 arithmetic on terms of that `magnitude`."""
    assert actual.shape == exact.shape
    magnitude = exact.abs() if magnitude is None else magnitude
    allowed = ulp(exact, actual.dtype) / 2 + fp32_ulps * 2.0**-24 * magnitude
    excess = (actual.double() - exact).abs() / allowed
    assert bool((excess <= 1).all()), (
        f"{(~(excess <= 1)).sum()} elements are off, by up to {excess.max():.2f}x"
    )


def exact_norm(h, weight, epsilon):
    h = h.double()
    return h / (h.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight.double()


def random_view(random, shape, dtype, device):
    """Random data of a shape, with its dimensions permuted, padded, stepped and offset in memory."""
    order = list(range(len(shape)))
    if random.random() < 0.5:
        order[:-1] = random.sample(order[:-1], len(order) - 1)
    if random.random() < 0.15:
        random.shuffle(order)
    aligned = random.random() < 0.6
    slices = []
    for axis in order:
        if axis == len(shape) - 1:
            start, step = (
                (random.choice([0, 16]), 1) if aligned else (random.randint(0, 3), random.randint(1, 2))
            )
        else:
            start, step = random.randint(0, 1), random.choice([1, 1, 2])
        slices.append(slice(start, start + shape[axis] * step, step))
    storage = normal(*(piece.stop for piece in slices), dtype=dtype, device=device)
    return storage[tuple(slices)].permute([order.index(axis) for axis in range(len(shape))])


def replay_in_graph(function):
    """Captures a call, and returns its result and the graph."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return result, graph
