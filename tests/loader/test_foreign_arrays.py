"""Arrays that reach the launcher through Python: other libraries', and torch's before 2.10."""

import ctypes

import numpy as np
import pytest
import torch

import jitops

from support import DATA

kernels = jitops.Module("exports", sources=[DATA / "exports.cu"])
needs_dlpack_1 = pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs DLPack 1.0")


class Plain:
    """A producer from before DLPack 1.0."""

    def __init__(self):
        self.values = np.arange(4, dtype=np.float32)

    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()


class FlagsItsCopy(Plain):
    def __dlpack__(self, *, max_version, **_):
        return self.values.__dlpack__(max_version=max_version, copy=True)


class MustCopy(Plain):
    def __dlpack__(self, *, copy=None, **_):
        if copy is False:
            raise BufferError("it must be copied")
        return self.values.copy().__dlpack__()


class PrefersToCopy(Plain):
    def __dlpack__(self, *, copy=None, **_):
        return (self.values if copy is False else self.values.copy()).__dlpack__()


class ReadOnlyByInterface(Plain):
    @property
    def __array_interface__(self):
        return {**self.values.__array_interface__, "data": (self.values.ctypes.data, True)}


class OfJax(Plain):
    __module__ = "jaxlib._jax"


@pytest.mark.parametrize(
    ("kind", "problem"),
    [
        pytest.param(FlagsItsCopy, "handed over as a copy", marks=needs_dlpack_1),
        (MustCopy, "handed over as a copy"),
        (ReadOnlyByInterface, "read-only"),
        (OfJax, "read-only"),
    ],
)
def test_an_array_that_would_lose_a_write_or_not_allow_it_is_only_read(kind, problem):
    array, out = kind(), torch.full([4], torch.nan)
    kernels.scale(out, array, 2.0)
    assert out.tolist() == [0, 2, 4, 6]
    with pytest.raises(ValueError, match=f"argument 1 is {problem}, and the op writes it: .*{kind.__name__}"):
        kernels.scale(array, out, 2.0)
    assert array.values.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [Plain, PrefersToCopy])
def test_an_array_that_can_be_written_in_place_is(kind):
    kernels.scale(array := kind(), torch.ones(4), 2.0)
    assert array.values.tolist() == [2] * 4


@needs_dlpack_1
def test_the_flags_of_another_librarys_exchange_api_are_obeyed():
    pointer, new = ctypes.pythonapi["PyCapsule_GetPointer"], ctypes.pythonapi["PyCapsule_New"]
    pointer.restype, new.restype = ctypes.c_void_p, ctypes.py_object
    tensor_at, tensor_bytes = 32, 48

    def managed_of(array):
        capsule = ctypes.py_object(array.values.__dlpack__(max_version=(1, 0)))
        capsules.append(capsule)
        return pointer(capsule, b"dltensor_versioned")

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_void_p))
    def give_managed(array, out):
        out[0] = managed_of(array)
        ctypes.pythonapi.PyCapsule_SetName(capsules[-1], used)
        return 0

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    def give_view(array, out):
        ctypes.memmove(out, managed_of(array) + tensor_at, tensor_bytes)
        return 0

    capsules, used, name = [], b"used_dltensor_versioned", b"dlpack_exchange_api"
    functions = [ctypes.cast(function, ctypes.c_void_p) for function in (give_managed, give_view)]
    table = (ctypes.c_void_p * 7)(1, 0, 0, functions[0], 0, functions[1], 0)
    array = type("Exchanged", (Plain,), {"__dlpack_c_exchange_api__": new(table, name, None)})()
    kernels.scale(array, array, 2.0)
    array.values.flags.writeable = False
    with pytest.raises(ValueError, match="argument 1 is read-only"):
        kernels.scale(array, array, 2.0)
    assert array.values.tolist() == [0, 2, 4, 6]


@pytest.mark.filterwarnings("ignore:.*(Graph break|does not know how to trace)")
def test_torch_compile_sees_no_callback_of_the_launcher():
    """It would make a constant of the first stream."""
    traced = []

    class Watched(Plain):
        def __dlpack__(self):
            traced.append(torch.compiler.is_dynamo_compiling() and torch.ones(1) is not None)
            return super().__dlpack__()

    def call(x):
        kernels.scale(x, array, 2.0)
        return x + 1

    array = Watched()
    assert torch.compile(call, backend="eager")(torch.empty(4)).tolist() == [1, 3, 5, 7]
    assert traced and not any(traced)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*(Graph break|does not know how to trace)")
def test_an_older_torchs_stream_is_asked_for_in_each_compiled_call():
    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    x = torch.ones(4, device="cuda").as_subclass(Older)
    stream_of = torch.compile(lambda: kernels.stream_of(x), backend="eager")
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            assert stream_of() == stream.cuda_stream


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


def test_jax_arrays_are_read_and_never_written(jax, device):
    x = (
        jax.device_put(np.arange(4, dtype=np.float32), jax.devices("cpu" if device == "cpu" else "gpu")[0])
        + 1
    )
    kernels.scale(out := torch.full([4], torch.nan, device=device), x, 2.0)
    assert out.tolist() == [2, 4, 6, 8]
    for immutable in (x, x.astype("bfloat16")):
        with pytest.raises(ValueError, match=r"argument 1 is read-only, and the op writes it: .*jax"):
            kernels.scale(immutable, out, 2.0)
    assert x.tolist() == [1, 2, 3, 4]


@pytest.mark.gpu
def test_jax_neither_frees_an_input_nor_reads_an_output_under_the_kernel(jax):
    slow_copy = jitops.Module("slow_copy", [DATA / "slow_copy.cu"]).slow_copy
    ones, out = jax.numpy.ones(256), torch.empty(256, device="cuda")
    for value in (1.0, 2.0, 3.0):
        seen_by_jax = jax.dlpack.from_dlpack(out.fill_(torch.nan))
        torch.cuda.synchronize()
        slow_copy(out, ones * value)
        reusing_the_input = [ones * -1.0 for _ in range(8)]
        assert (seen_by_jax * 1.0).tolist() == out.tolist() == [value] * 256
        del reusing_the_input


@pytest.mark.gpu
def test_managed_memory():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Device(torch.cuda.device_count() - 1), cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        x = cupy.arange(4, dtype=cupy.float32)
        kernels.scale(x, x, 2.0)
        kernels.scale(x[:0], cupy.empty(0, cupy.float32), 2.0)
        assert x.tolist() == [0, 2, 4, 6]
