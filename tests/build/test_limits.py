"""Past a stated limit, a quick refusal. Variants that are only declared have none."""

import os
import pickle

import pytest

import jitops
from jitops.base import limits

from support import GPU_ARCHS

HUGE = "variants={'A': range(10**30), 'B': range(10**6), 'C': [str(i) for i in range(1000)]}"


def test_any_number_of_variants_may_be_declared_and_used(project):
    project.write("answer.h", "#define ANSWER (A + B + C)\n")
    project.declare(HUGE)
    module = pickle.loads(pickle.dumps(project.module()))
    assert module.variant(A=10**9, B=20, C=3).answer() == 10**9 + 23
    assert module.variants[1] == {"A": "0", "B": "0", "C": "1"} and len(repr(module)) < 400
    for wrong in (-1, 10**30, "01", 1.0):
        with pytest.raises(ValueError, match=r"Its variants are A of 0, 1, .* and 988 more$") as raised:
            module.variant(A=wrong, B=0, C=0)
        assert len(str(raised.value)) < 400
    assert [record["current"] for record in project.listing("ops.py")] == [True]
    assert (
        "A=1000000000,B=20,C=3] for cpu: up to date" in project.cli("why", "ops.py", "--arch", "cpu").stdout
    )


def test_a_long_list_of_variants_gives_a_short_error():
    module = jitops.Module("listed", ["op.cpp"], variants=[{"N": n} for n in range(5000)])
    with pytest.raises(ValueError, match=r"Its variants are N=0; N=1; .*N=11 and 4,988 more$"):
        module.variant(N=-1)
    assert module.variants == [{"N": str(n)} for n in range(5000)]


def test_one_command_builds_only_so_many_libraries(project):
    project.declare(HUGE)
    refused = project.cli("build", "ops.py", "--arch", "cpu", succeeds=False)
    assert refused.returncode == 2 and "one command builds at most 10,000" in refused.stderr
    project.declare("variants={'N': range(5001)}")
    with pytest.raises(ValueError, match="10,002 libraries"):
        project.module().build_all("cpu", "cpu_wave64")
    assert not project.cache.exists()


def test_a_library_has_only_so_many_sources():
    module = jitops.Module("many", [f"/{n}.cpp" for n in range(limits.UNITS_PER_LIBRARY + 1)])
    with pytest.raises(ValueError, match=r"10,001 sources and code objects.*at most 10,000"):
        module.build("cpu")


@pytest.mark.parametrize("arch", ["cpu", *GPU_ARCHS])
@pytest.mark.parametrize("name", ["op.cpp", "answer.h"])
def test_a_huge_source_or_header_is_refused_unread(project, arch, name):
    project.module().build(arch)
    os.truncate(project.root / name, 1 << 40)
    with pytest.raises(jitops.BuildError, match=f"{name} is larger than the limit of 128 MiB"):
        project.module().build(arch)


@pytest.mark.parametrize("arch", ["cpu", *GPU_ARCHS])
def test_a_header_that_includes_itself_twice_is_refused(project, arch):
    project.write("answer.h", '#include "answer.h"\n' * 2)
    with pytest.raises(jitops.BuildError, match=r"answer\.h:\d.*nested deeper than the limit of 198"):
        project.module().build(arch)


def test_headers_may_nest_up_to_the_limit(project):
    project.write("answer.h", '#include "0.h"\n')
    for depth in range(196):
        project.write(f"{depth}.h", f'#include "{depth + 1}.h"\n')
    for value in (1, 2):
        project.write("196.h", f"#define ANSWER {value}\n")
        assert project.module().answer() == value


def test_a_source_that_is_a_pipe_is_refused(project):
    (project.root / "op.cpp").unlink()
    os.mkfifo(project.root / "op.cpp")
    with pytest.raises(jitops.BuildError, match=r"op\.cpp: it is not a file"):
        project.module().answer()
