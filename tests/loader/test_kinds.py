"""The kinds of argument and result beyond tensors and numbers, in bare exports."""

import sys

import numpy as np
import pytest
import torch

import jitops

from support import DATA, GPU_ARCHS

kernels = jitops.Module("kinds", [DATA / "kinds.cu"])
DEFAULTS = [ord("a"), 216, -7, -7, 1, -7, -7, 12, 0.75]


def echo(*arguments, **keywords):
    kernels.echo(out := torch.full([9], torch.nan, dtype=torch.float64), out, *arguments, **keywords)
    return out.tolist()


def test_every_kind_arrives():
    given = ("é\0", torch.bfloat16, -1, 0.5, False, torch.float8_e5m2, "", (3, np.int64(4), 5), [1, 0.5])
    assert echo(*given) == [sum("é".encode()), 416, -1, 0.5, 0, 8, 0, 345, 1.5]
    assert echo("", np.int8, None, None, None, None, None, [], None) == [0, 8, -7, -7, -7, -7, -7, 0, -7]
    assert echo("", np.dtype("float64"), 0, 0, np.True_, np.uint16, "ab", torch.Size([6]), ()) == [
        0,
        264,
        0,
        0,
        1,
        16,
        2,
        6,
        0,
    ]


def test_keywords_and_defaults():
    assert echo() == DEFAULTS
    assert echo("b", weights=[2], limit=3) == [ord("b"), 216, 3, *DEFAULTS[3:8], 2]
    assert kernels.rows_twice(offset=1, matrix=torch.ones(3)) == 7
    assert kernels.rows_twice(torch.ones(3)) == 6


def test_lists_of_tensors(device):
    terms = list(torch.arange(800.0, device=device).view(100, 8))
    kernels.weighted_sum(out := torch.full([8], torch.nan, device=device), terms, [0.5] * 100, scale=2)
    assert torch.equal(out, sum(terms))
    kernels.weighted_sum(out, [])
    kernels.add_to_each((out, terms[0]), terms[1])
    assert terms[0].tolist() == list(range(8, 24, 2)) and torch.equal(out, sum(terms))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("exception", "message", "call"),
    [
        (TypeError, "echo: mode must be a str, not <class 'bytes'>", lambda x: echo(b"a")),
        (ValueError, "mode cannot be used: .*surrogates", lambda x: echo("\ud800")),
        (ValueError, "echo: no mode 'ba'$", lambda x: echo("bad")),
        (TypeError, "dtype must be a dtype, not <class 'str'>", lambda x: echo(dtype="float32")),
        (TypeError, "other must be a dtype or None, not <class 'dict'>", lambda x: echo(other={})),
        (ValueError, "dtype cannot be used: .* no element type >f4", lambda x: echo(dtype=np.dtype(">f4"))),
        (TypeError, "limit must be an int or None, not <class 'float'>", lambda x: echo(limit=1.0)),
        (TypeError, "scale must be a float or None, not <class 'torch.Tensor'>", lambda x: echo(scale=x[0])),
        (TypeError, "flag must be a bool or None", lambda x: echo(flag=2)),
        (TypeError, "sizes must be a list of ints, not <class 'int'>", lambda x: echo(sizes=1)),
        (TypeError, r"sizes\[1\] must be an int, not <class 'list'>", lambda x: echo(sizes=[1, [2]])),
        (ValueError, "sizes: 4294967296 does not fit", lambda x: echo(sizes=[2**32])),
        (TypeError, "has no parameter 'mod', only .'out', 'like', 'mode'", lambda x: echo(mod="a")),
        (TypeError, "got 'mode' twice", lambda x: echo("a", mode="a")),
        (TypeError, "is missing the argument 'like'", lambda x: kernels.echo(x, mode="a")),
        (TypeError, "takes 2 arguments, not 3", lambda x: kernels.rows_twice(x, 1, 1)),
        (TypeError, "takes no keyword arguments", lambda x: kernels.add_to_each([], x=x)),
        (TypeError, r"terms\[1\] must be a tensor", lambda x: kernels.weighted_sum(x, [x, None])),
        (TypeError, "terms must be a list of tensors", lambda x: kernels.weighted_sum(x, x)),
        (ValueError, r"terms\[0\] cannot be used", lambda x: kernels.weighted_sum(x, terms=[x.to("meta")])),
        (ValueError, "weights: a list of 0 has no item 0", lambda x: kernels.weighted_sum(x, [x])),
        (
            TypeError,
            r"terms\[1\]: expected a float32 tensor, got int32",
            lambda x: kernels.weighted_sum(x, [x, x.int()], [1, 1]),
        ),
        (TypeError, "argument 2: expected a float32 tensor", lambda x: kernels.add_to_each([x], x.int())),
        (
            ValueError,
            r"argument 1\[0\] is read-only",
            lambda x: kernels.add_to_each([read_only(x.numpy())], x),
        ),
        (
            ValueError,
            r"matrix: a tensor of shape \[\] has no dimension 0",
            lambda x: kernels.rows_twice(x[0]),
        ),
        (
            ValueError,
            "matrix: an optional tensor that the op needs here is None",
            lambda x: kernels.rows_twice(None),
        ),
        (ValueError, "offset: an optional argument that", lambda x: kernels.rows_twice(x, None)),
        (jitops.Error, "only a tensor from jitops::new_tensor", lambda x: kernels.returns_its_argument(x)),
        (ValueError, r"tensor of shape \[-1, 3\]", lambda x: kernels.make(x, -1, torch.int8)),
        (RuntimeError, "allocate memory", lambda x: kernels.make(x, 2**58, torch.int8)),
        (
            TypeError,
            "numpy has no element type bfloat16",
            lambda x: kernels.make(x.numpy(), 1, torch.bfloat16),
        ),
    ],
)
def test_an_error_names_its_cause(exception, message, call):
    with pytest.raises(exception, match=message):
        call(torch.ones(4))


def test_calls_leak_no_references():
    x, array = torch.ones(4), np.ones(4, np.float32)
    terms = (x, array)
    before = [sys.getrefcount(each) for each in (x, array, terms)]
    for _ in range(10):
        kernels.weighted_sum(x, terms, weights=[1, 0])
        with pytest.raises(ValueError, match="cannot be used"):
            kernels.weighted_sum(x, [*terms, x.to("meta")])
    assert [sys.getrefcount(each) for each in (x, array, terms)] == before
    for like in terms:
        result, fresh = kernels.positives(like), like + 0
        assert sys.getrefcount(result) == sys.getrefcount(fresh)


def test_a_result_of_a_size_that_the_kernel_finds(device):
    x = torch.randn(100, generator=torch.Generator().manual_seed(0)).to(device)
    assert torch.equal(kernels.positives(x), x[x > 0])
    assert kernels.positives(-x.abs()).shape == (0,)
    for dtype in (torch.bool, torch.float8_e5m2, torch.int64):
        made = kernels.make(x, 2, dtype)
        assert (made.shape, made.dtype, made.device) == ((2, 3), dtype, x.device)


def test_a_result_is_of_the_callers_kind():
    found = kernels.positives(np.float32([1, -1, 2]))
    assert type(found) is np.ndarray and found.tolist() == [1, 2]
    assert kernels.make(found, 1, np.bool_).dtype == np.bool_
    assert type(kernels.make(None, 1, np.int8)) is torch.Tensor


@pytest.mark.gpu
def test_a_result_for_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        found = kernels.positives(cupy.array([1, -1, 2], cupy.float32))
        assert type(found) is cupy.ndarray and found.tolist() == [1, 2]


def test_host_tensors(device):
    table, copy = (torch.arange(2.0, 6.0), torch.zeros(4))
    if device == "cuda":
        table, copy = table.pin_memory(), copy.pin_memory()
    kernels.add_table(out := torch.empty(4, device=device), table, copy)
    assert out.tolist() == copy.tolist() == [4, 6, 8, 10]
    kernels.weighted_sum(copy[1:], [out[1:], table[1:]], [1, 1])
    assert out.tolist() and copy.tolist() == [4, 9, 12, 15]


@pytest.mark.gpu
def test_host_tensors_must_be_pinned_and_on_the_host():
    x = torch.ones(4, device="cuda")
    with pytest.raises(
        ValueError, match=r"table is on cpu:0, but .* cuda:0, and table is not in pinned memory"
    ):
        kernels.add_table(x, x.cpu())
    with pytest.raises(ValueError, match=r"terms\[0\] is on cuda:0, but .* cpu:0, and out is not in pinned"):
        kernels.weighted_sum(x.cpu(), [x], [1])
    with pytest.raises(ValueError, match="table must be in the host's memory"):
        kernels.add_table(x, x)


@pytest.mark.gpu
def test_torch_does_not_reuse_a_pinned_tensor_under_the_kernel():
    out = torch.empty(4, device="cuda")
    kernels.add_table(out, torch.ones(4).pin_memory())
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    kernels.add_table(out, torch.full([4], 2.0).pin_memory())
    reusing = [torch.zeros(4).pin_memory() for _ in range(4)]
    assert out.tolist() == [4] * 4
    del reusing


@pytest.mark.parametrize("arch", GPU_ARCHS)
@pytest.mark.slow
def test_it_compiles_for_gpus(arch):
    assert arch.encode() in kernels.build(arch).read_bytes()
