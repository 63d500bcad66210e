"""Macros that take any integer, and the variants that are built ahead."""

import enum
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from torch import Tensor

import jitops
from jitops.base import limits
from jitops.loader.table import Dtype, Size, Table, Value
from jitops.loader.variants import Numbers

from support import NO_TOOLS

SOURCE = """
#include <jitops/op.h>
int64_t value() { return N; }
void fill(jitops::MutTensor out, jitops::Tensor) { out.data<int64_t>()[0] = N * 10 + sizeof(jitops::DTYPE); }
JITOPS_EXPORT(value);
JITOPS_EXPORT(fill);
"""
OPEN = {"DTYPE": ["float32", "float16"], "N": int}
DECLARED = "variants={'N': int, 'TILE': [1, 2]}, prebuild=[{'TILE': 2, 'N': 40}]"


def declare(variants=OPEN, **options):
    return jitops.load_inline("opened", SOURCE, language="cpp", variants=variants, **options)


def test_an_open_macro_takes_any_integer():
    module = declare()
    for n in (3, -(2**63)):
        assert module.variant(DTYPE=torch.float32, N=n).value() == n
    for same in (np.int16(3), enum.IntEnum("Sizes", {"small": 3}).small):
        assert module.variant(DTYPE="float32", N=same) is module.variant(DTYPE="float32", N=3)


@pytest.mark.parametrize(
    "value", ["3", "3; evil", 3.0, True, np.True_, None, torch.int8, torch.tensor(3), [3]]
)
def test_it_refuses_anything_else(value):
    module = declare()
    module.variant(DTYPE="float32", N=1)  # which is equal to True
    for narrowed in (module, module.variant(DTYPE="float32", N=3)):
        with pytest.raises(TypeError, match="opened: N must be an integer, not "):
            narrowed.variant(DTYPE="float32", N=value)


@pytest.mark.parametrize("value", [2**64, -(2**63) - 1, 10**5000], ids=["above", "below", "huge"])
def test_it_refuses_what_a_compiler_would_cut_short(value):
    with pytest.raises(ValueError, match="N must fit in 64 bits"):
        declare().variant(DTYPE="float32", N=value)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"variants": {"N": float}},
            TypeError,
            "N takes a list of values, or int for any integer, not float",
        ),
        ({"variants": {"N": [int]}}, TypeError, "to let N be any integer, pass variants={'N': int}"),
        ({"variants": [{"N": int}]}, TypeError, "int is not a value"),
        ({"variants": {"N N": int}}, ValueError, "not a macro name"),
        ({"prebuild": {"DTYPE": "float32", "N": 1}}, TypeError, "prebuild must be a list of dicts"),
        ({"prebuild": [{"N": 1}]}, TypeError, r"is chosen by \['DTYPE', 'N'\], not by \['N'\]"),
        ({"prebuild": [{"DTYPE": "float32", "N": "1"}]}, TypeError, "N must be an integer"),
        ({"prebuild": [{"DTYPE": "int8", "N": 1}]}, ValueError, "float32, float16 with N of any integer$"),
    ],
)
def test_a_bad_declaration_names_its_fault(options, error, message):
    with pytest.raises(error, match=message):
        declare(**options)


def test_variants_lists_what_is_built_ahead_as_variant_takes_it():
    module = declare(prebuild=[{"N": 3, "DTYPE": torch.float32}] * 2)
    assert module.variants == [{"DTYPE": "float32", "N": 3}] and declare().variants == []
    assert module.variant(**module.variants[0]).value() == 3
    assert module.variant(DTYPE="float16", N=5).variants == [{"DTYPE": "float16", "N": 5}]
    with pytest.raises(AttributeError, match=r"as in .variant\(DTYPE='float32', N=1\)"):
        module.value()


def test_a_pickle_stays_open_and_keeps_its_prebuild():
    module = declare(prebuild=[{"DTYPE": "float32", "N": 3}])
    whole, narrowed = pickle.loads(pickle.dumps((module, module.variant(DTYPE="float16", N=5))))
    assert whole.variants == module.variants and whole.variant(DTYPE="float16", N=5).value() == 5
    assert whole.build_all("cpu") == [module.variant(DTYPE="float32", N=3).build("cpu")]
    assert narrowed.value() == 5 and narrowed.build_all("cpu") == [narrowed.build("cpu")]


def test_the_commands_go_by_prebuild_and_by_what_was_built(project):
    project.write("answer.h", "#define ANSWER (N + TILE)\n")
    project.declare(DECLARED)
    assert "N=40,TILE=2] for cpu: will build" in project.cli("why", "ops.py", "--arch=cpu").stdout
    assert "1 built, 0 up to date" in project.cli("build", "ops.py", "--arch=cpu").stdout
    assert project.module().variant(N=7, TILE=1).answer() == 8
    assert project.cli("why", "ops.py", "--arch=cpu").stdout.count("up to date") == 2
    assert "Removed 0 entries" in project.cli("clean", "ops.py", "--stale").stdout
    project.declare("variants={'N': int, 'TILE': [2]}")
    assert {r["variant"]["N"]: r["current"] for r in project.listing("ops.py")} == {"40": True, "7": False}
    nothing = project.cli("build", "ops.py", "--arch=cpu")
    assert "0 built, 0 up to date" in nothing.stdout and "give it prebuild=[...]" in nothing.stderr


def test_prebuild_picks_from_a_billion_listed_variants(project):
    axes = "{'A': range(1000), 'B': range(1000), 'C': range(1000)}"
    project.declare(f"variants={axes}, prebuild=[dict(A=1, B=2, C=3)]")
    assert project.module().build_all("cpu") == project.libraries() and len(project.libraries()) == 1


def test_availability_and_the_cure_for_a_miss(project, monkeypatch):
    project.write("answer.h", "#define ANSWER (N + TILE)\n")
    project.declare("variants={'N': int, 'TILE': [1, 2]}")
    bare = project.module()
    assert bare.available("cpu") and not project.libraries()
    without_tools = "from ops import kernels; print(kernels.available('cpu').ok)"
    assert project.run(without_tools, env=NO_TOOLS).stdout == "False\n"
    project.declare(DECLARED)
    assert project.module().available("cpu") and len(project.libraries()) == 1
    monkeypatch.setenv("JITOPS_NO_BUILD", "1")
    assert project.module().available("cpu") and "JITOPS_NO_BUILD is set" in bare.available("cpu").reason
    other = project.module().variant(N=41, TILE=2)
    assert not other.available("cpu")
    with pytest.raises(jitops.NotBuiltError, match=r"add N=41,TILE=2 to the module's prebuild"):
        other.answer()


def test_compiling_many_variants_warns_once_and_loading_them_never(project, monkeypatch):
    monkeypatch.setattr(limits, "QUIETLY_COMPILED_VARIANTS", 1)
    project.write("answer.h", "#define ANSWER N\n")
    project.declare("variants={'N': int}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [project.module().variant(N=n).answer() for n in (0, 0, 1, 2)] == [0, 0, 1, 2]
    assert len(caught) == 1 and "compiled 2 variants of demo, the last for N=1" in str(caught[0].message)
    warm = "from jitops.base import limits; limits.QUIETLY_COMPILED_VARIANTS = 1; from ops import kernels\n"
    assert project.run(warm + "for n in range(3): kernels.variant(N=n).answer()").stderr == ""


def filling(chooses, **options):
    @jitops.op(chooses, **options)
    def fill(x: Tensor) -> Tensor:
        return x.new_empty(1, dtype=torch.int64)

    return fill


@pytest.mark.slow
@pytest.mark.parametrize("how", ["function", "table", "rounding table"])
def test_an_op_specialises_on_a_size_also_when_compiled(how):
    if how == "function":
        fill = filling(declare(), variant=lambda x: (x.dtype, x.shape[0]))
    else:
        facts = {"DTYPE": Dtype("x"), "N": Size("x", 0, round_up=how != "table")}
        fill = filling(Table(facts, [declare()]))
    torch.compiler.reset()
    compiled = torch.compile(lambda x: fill(x) + 1000, backend="aot_eager", fullgraph=True, dynamic=True)
    for x, expected in [(torch.ones(3), 34), (torch.ones(5).half(), 52)]:
        assert (fill(x).item(), compiled(x).item()) == (expected, expected + 1000)
    with pytest.raises(TypeError, match="float64"):
        fill(torch.ones(3).double())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_a_compiled_function_may_choose_a_variant_by_a_dynamic_size():
    module = declare()
    torch.compiler.reset()

    @torch.compile(backend="eager", dynamic=True)
    def scaled(x):
        return x * module.variant(DTYPE=x.dtype, N=x.shape[0]).value()

    assert [scaled(x)[0].item() for x in (torch.ones(3), torch.ones(5).half(), torch.ones(3))] == [3, 5, 3]


def test_an_op_that_cannot_give_an_integer_is_told_so():
    with pytest.raises(TypeError, match="module opened has variants"):
        filling(declare(prebuild=[{"DTYPE": "float32", "N": 3}]))
    with pytest.raises(TypeError, match=r"N must be an integer, not 1\.5"):
        filling(declare(), variant=lambda x: (x.dtype, x.shape[0] / 2))(torch.ones(3))
    with pytest.raises(TypeError, match="takes any integer for N, so its table needs that fact"):
        filling(Table({"DTYPE": Dtype("x")}, [declare()]))(torch.ones(3))
    with pytest.raises(TypeError, match=r"n must be an integer, not 1\.5"):
        Table({"N": Value("n")}, [declare()]).choose(1.5)
    with pytest.raises(TypeError, match="x must be float16 or float32, not float64"):
        Table({"N": Size("x", 0), "DTYPE": Dtype("x")}, [declare()]).choose((3, torch.float64))


def test_a_table_rounds_up_among_a_trillion_variants_at_once():
    table = Table({"N": Size("x", 0, round_up=True)}, [declare({"N": range(0, 10**14, 100)})])
    assert table.choose(10**13 + 1)[0][1].variants == [{"N": str(10**13 + 100)}]
    draw = random.Random(0)
    for _ in range(2000):
        numbers = range(draw.randint(-9, 9), draw.randint(-9, 9), draw.choice([-3, -1, 1, 2, 5]))
        least = draw.randint(-12, 12)
        assert Numbers(numbers).first_at_least(least) == next((str(n) for n in numbers if n >= least), None)


@pytest.mark.gpu
def test_a_new_value_may_come_during_capture():
    source = """
    #include <jitops/gpu.h>
    __global__ void add_kernel(float* x) { x[0] += N; }
    void add(jitops::MutTensor x) { jitops::launch(add_kernel, {1, 1}, x.data<float>()); }
    JITOPS_EXPORT(add);
    """
    module = jitops.load_inline("captured", source, variants={"N": int})
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    n = random.randrange(1, 2**20)  # so that no cache has it
    with torch.cuda.graph(graph):
        module.variant(N=n).add(x)
    graph.replay()
    graph.replay()
    assert x.item() == 2 * n
