import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import jitops
from jitops.loader import element_types

from support import DATA, SOURCE, on

kernels = jitops.Module("exports", sources=[DATA / "exports.cu"])


def test_a_kernel_runs(device):
    x, bias, out = torch.randn(3, 1000, device=device)
    assert kernels.affine(out, x, bias, 2.0) is None
    torch.testing.assert_close(out, 2 * x + bias)
    kernels.affine(out, x, None, 3)
    assert torch.equal(out, 3 * x)
    kernels.scale(out[:0], x[:0], 1.0)


def test_scalars_cross_both_ways():
    assert kernels.mix(2, 0.5, True) == -2.5
    assert kernels.mix(np.int32(-1), np.float32(-1), 0) == -2
    assert kernels.same_int64(-(2**63)) == -(2**63)
    assert kernels.is_given(None) is False
    assert kernels.is_given(torch.ones(1)) is True
    assert kernels["build"](True) is True


@pytest.mark.parametrize(
    ("exception", "message", "call"),
    [
        (TypeError, "takes 3 arguments, not 2", lambda x: kernels.scale(x, x)),
        (TypeError, "at most 64", lambda x: kernels.scale(*[x] * 65)),
        (TypeError, "argument 2 must be a tensor, not <class 'list'>", lambda x: kernels.scale(x, [1], 1.0)),
        (
            TypeError,
            "argument 2 must be a tensor, not <class 'NoneType'>",
            lambda x: kernels.scale(x, None, 1.0),
        ),
        (TypeError, "argument 3 must be a float", lambda x: kernels.scale(x, x, x[0])),
        (TypeError, "argument 1 must be an int", lambda x: kernels.same_int64(1.5)),
        (TypeError, "argument 3 must be a bool", lambda x: kernels.mix(1, 1.0, 2)),
        (TypeError, "expected a float32 tensor, got bfloat16", lambda x: kernels.scale(x, x.bfloat16(), 1.0)),
        (ValueError, "argument 1 cannot be used: .*too", lambda x: kernels.same_int64(2**63)),
        (ValueError, "-1 does not fit a parameter of type uint32", lambda x: kernels.same_unsigned(-1)),
        (
            ValueError,
            r"out has shape \[4\], but x has \[2, 2\]",
            lambda x: kernels.scale(x, x.view(2, 2), 1.0),
        ),
        (ValueError, "must be contiguous", lambda x: kernels.scale(x[:2], x[::2], 1.0)),
        (ValueError, "has no dimension -2", lambda x: kernels.stride(x, -2)),
        (ValueError, "resolve_neg", lambda x: kernels.scale(x, torch._neg_view(x), 1.0)),
        (ValueError, "resolve_conj", lambda x: kernels.stride(x.cfloat().conj(), 0)),
        (ValueError, "no memory", lambda x: kernels.scale(x, TwoTensor(x, x), 1.0)),
        (
            ValueError,
            "argument 2 cannot be used",
            lambda x: kernels.scale(x, FakeTensorMode().from_tensor(x), 1.0),
        ),
        (ValueError, "argument 1 cannot be used", lambda x: kernels.stride(x.to("meta"), 0)),
        (ValueError, "argument 1 cannot be used", lambda x: kernels.stride(x.to_sparse(), 0)),
        (AttributeError, "no export 'scal'. It exports affine, build,", lambda x: kernels.scal(x)),
        (jitops.Error, "exports.throws: thrown from C", lambda x: kernels.throws(True)),
        (jitops.Error, "unknown C.. exception", lambda x: kernels.throws(False)),
    ],
)
@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_bad_calls_raise(exception, message, call):
    with pytest.raises(exception, match=message):
        call(torch.ones(4))


def test_a_refused_launch_raises_and_leaves_the_device_usable(device):
    x = torch.ones(4, device=device)
    with pytest.raises(jitops.LaunchError, match=r"exports\.oversized_block on "):
        kernels.oversized_block(x)
    kernels.scale(x, x, 2.0)
    assert (x + 1).tolist() == [3] * 4


def test_calls_leak_no_references():
    x, array = torch.ones(4), np.ones(4, np.float32)
    kernels.scale(x, array, 1.0)
    before = sys.getrefcount(x), sys.getrefcount(array)
    for _ in range(10):
        kernels.scale(x, array, 1.0)
        with pytest.raises(TypeError):
            kernels.scale(x, array, "a")
    assert (sys.getrefcount(x), sys.getrefcount(array)) == before


def test_numpy_arrays():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    out = np.full_like(x, np.nan)
    x.flags.writeable = False
    kernels.scale(out, x, 2.0)
    np.testing.assert_array_equal(out, 2 * x)
    assert [kernels.stride(x, 0), kernels.stride(x.T, 0), kernels.stride(x[::-1], 0)] == [4, 1, -4]
    with pytest.raises(ValueError, match="argument 1 is read-only"):
        kernels.scale(x, out, 2.0)


def test_a_torch_without_the_exchange_api(device):
    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    x = torch.randn(8, device=device, requires_grad=True)
    out = torch.empty(8, device=device)
    kernels.scale(out.as_subclass(Older), x.as_subclass(Older), 2.0)
    assert torch.equal(out, 2 * x)
    for name in filter(vars(torch).get, element_types.FP8_CODES):
        with pytest.raises(TypeError, match=f"got {name}$"):
            kernels.scale(out, out.to(getattr(torch, name)).as_subclass(Older), 2.0)


@pytest.mark.gpu
def test_the_current_stream_and_one_device():
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert kernels.stream_of(x) == side.cuda_stream
    assert kernels.stream_of(x) == torch.cuda.current_stream().cuda_stream
    with pytest.raises(ValueError, match="argument 2 is on cpu:0, but the tensors before it are on cuda:0"):
        kernels.scale(x, x.cpu(), 1.0)


@pytest.mark.gpu
def test_a_thread_with_no_current_device():
    from concurrent.futures import ThreadPoolExecutor

    x = torch.ones(4, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernels.scale, x, x, 5.0).result()
    assert x.tolist() == [5] * 4


@pytest.mark.gpu
def test_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.arange(100000, dtype=cupy.float32)
        out = cupy.full_like(x, cupy.nan)
        kernels.scale(out, x, 2.0)
        assert kernels.stream_of(x) == stream.ptr
        assert bool((out == 2 * x).all())
        with pytest.raises(ValueError, match="current stream differs"):
            kernels.scale(torch.empty(100000, device="cuda"), x, 1.0)


def test_variants_build_only_what_is_called(project):
    source = "#include <jitops/op.h>\nint size() { return sizeof(jitops::T) * N; }\nJITOPS_EXPORT(size);"
    module = jitops.load_inline("sized", source, variants={"T": [torch.float16, torch.float32], "N": [1, 3]})
    assert module.variant(T=torch.float32, N=3).size() == 12
    assert module.variant(N=1, T="float16").size() == 2
    assert module.variant(T=np.dtype("float32"), N=3) is module.variant(T="float32", N=3)
    assert module.variant(T=np.float32, N=np.int64(3)) is module.variant(T="float32", N=3)
    assert module.variant(T=np.float16, N=np.True_) is module.variant(T="float16", N=1)
    with pytest.raises(TypeError, match="does not support T=float64"):
        module.variant(T=np.float64, N=1)
    assert len(project.libraries()) == 2
    assert sorted(module.build_all("cpu")) == project.libraries() and len(project.libraries()) == 4
    with pytest.raises(ValueError, match="does not support T=float16,N=2"):
        module.variant(T="float16", N=2)
    with pytest.raises(AttributeError, match=r"choose one, as in \.variant\(T='float16', N='1'\)"):
        module.size()


def test_options_per_backend_and_arch(project):
    project.write("op.cpp", SOURCE.replace("return ANSWER;", "int other(); return ANSWER + other() + A + B;"))
    project.write("other.cpp", "#include <hundred.h>\n#include <math.h>\nint other() { return HUNDRED; }")
    project.write("include/hundred.h", "#define HUNDRED 100\n")
    module = jitops.Module(
        "options",
        sources={
            "all": [project.root / "op.cpp"],
            "cpu": [project.root / "other.cpp"],
            "cuda": ["absent.cu"],
        },
        include_dirs=[project.root / "include"],
        defines={"A": "(5 * 2)"},
        flags={"cpu": ["-DB=1000"], "gfx950": ["--no-such-flag"]},
        link_flags=["-lm"],
        archs=["cpu", "9.0"],
    )
    assert module.answer() == 1111
    with pytest.raises(jitops.Error, match="does not support gfx950, only cpu, sm_90"):
        module.build("gfx950")


@pytest.mark.parametrize(
    ("exception", "message", "options"),
    [
        *(
            (ValueError, "not a module name", {"name": name})
            for name in ["a/b", "..", "a..b", "", ".x", "a b", "a\n"]
        ),
        (TypeError, "must be a list", {"sources": "a.cu"}),
        (ValueError, "no sources", {"sources": []}),
        (ValueError, "must end in .cu", {"sources": ["a.txt"]}),
        (ValueError, "one line", {"sources": ["a\n.cu"]}),
        (ValueError, "'rocm' is not", {"sources": {"rocm": ["a.cu"]}}),
        (ValueError, "not a macro name", {"defines": {"A B": 1}}),
        (ValueError, "one line", {"defines": {"A": "1\n#error"}}),
        (ValueError, "backslash", {"defines": {"A": "1\\"}}),
        (TypeError, "must map", {"defines": ["A=1"]}),
        (TypeError, "must be a list", {"flags": "-O3"}),
        (ValueError, "at least one value", {"variants": {"A": []}}),
        (ValueError, "same macros", {"variants": [{"A": 1}, {"B": 1}]}),
        (ValueError, "C identifier", {"code_objects": ["a-b.cubin"]}),
    ],
)
def test_bad_declarations_are_refused(exception, message, options):
    with pytest.raises(exception, match=message):
        jitops.Module(**{"name": "fine", "sources": ["a.cu"], **options})


def test_a_missing_source_is_named(project):
    with pytest.raises(jitops.BuildError, match=r"absent\.cu: No such file"):
        jitops.Module("absent", [project.root / "absent.cu"]).build("cpu")


def test_libraries_do_not_share_statics(project):
    source = """#include <jitops/op.h>
    inline int& counter() { static int count; return count; }
    int next() { return ++counter(); }
    JITOPS_EXPORT(next);"""
    first, second = (jitops.load_inline(name, source, language="cpp") for name in ("first", "second"))
    assert [first.next(), first.next(), second.next()] == [1, 2, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch", [*(on("cuda", f"sm_{n}") for n in (80, 90, 100)), on("hip", "gfx942"), on("hip", "gfx950")]
)
def test_one_source_builds_for_every_gpu(arch):
    library = kernels.build(arch=arch)
    assert isinstance(library, Path) and arch.encode() in library.read_bytes()
    needed = subprocess.check_output(["readelf", "-d", library], text=True)
    assert not any(name in needed for name in ("torch", "python", "cudart", "libcuda"))


def test_import_declaration_and_building_need_no_torch_or_gpu(project):
    project.run("""
import os, sys
import jitops, jitops.ops.declarations.rmsnorm
jitops.Module("nothing", ["/no/such/file.cu"]).export
assert not os.path.exists(os.environ["JITOPS_CACHE_DIR"])
from jitops.cli import main
for command in (["build", "ops.py", "--arch", "cpu"], ["list"], ["clean"]):
    assert main(command) == 0
maps = open("/proc/self/maps").read()
assert "torch" not in sys.modules and "libcuda" not in maps and "libamdhip" not in maps
""")


def test_a_lazy_build_says_one_line_and_a_hit_nothing(project):
    assert project.run().stderr == "jitops: compiling demo for cpu\n"
    assert project.run().stderr == ""
    assert "loaded demo for cpu from" in project.run(env={"JITOPS_VERBOSE": "On"}).stderr


def test_available(project, monkeypatch):
    assert project.module().available("cpu") == (True, None)
    project.set_answer("undeclared")
    broken = project.module().available("cpu")
    assert not broken and "undeclared" in broken.reason
    assert "not a device" in project.module().available("tpu").reason
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler" in project.module().available("cpu").reason
    project.set_answer(1)
    assert project.module().available(torch.device("cpu"))
    project.declare("archs=['gfx950']")
    assert "does not support cpu" in project.module().available("cpu").reason


@pytest.mark.gpu
def test_available_on_the_gpu():
    assert kernels.available() and kernels.available("cuda:0")
    assert not kernels.available("cuda:63")


def test_available_builds_one_variant_at_most(project, monkeypatch):
    project.declare("variants={'N': [None, 2, 3]}")
    module = project.module()
    assert module.available("cpu") and module.available("cpu") and len(project.libraries()) == 1
    monkeypatch.setenv("JITOPS_NO_BUILD", "1")
    assert "demo[N=2] for cpu is not built" in module.available("cpu").reason
    assert module.variant(N=None).available("cpu")


def test_a_loaded_module_can_be_copied_and_pickled(project):
    module = project.module()
    assert (
        module.answer() == copy.deepcopy(module).answer() == pickle.loads(pickle.dumps(module)).answer() == 1
    )


def test_a_miss_names_the_file_whose_import_declares_the_module(project):
    project.write("helper.py", "import jitops\ndef make(): return jitops.Module('demo', ['op.cpp'])")
    project.write("ops.py", "import helper\nkernels = helper.make()")
    assert "/ops.py --arch cpu`" in project.run(env={"JITOPS_NO_BUILD": 1}, succeeds=False).stderr
