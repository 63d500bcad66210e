"""JITOPS_RECORD, and `jitops build --from`."""

import json
import random
import shutil
import sys

import pytest

import jitops
from jitops.cli import registry, replay
from jitops.loader import record

from support import GPU_ARCHS, NO_GPU, NO_TOOLS, SOURCE, finish

SCRIPT = """
import jitops
from ops import kernels

def in_a_function(answer):
    return jitops.Module("local", ["op.cpp"], include_dirs=["."], defines={"X": answer}, variants={"N": int})

if __name__ == "__main__":
    text = '#include <jitops/op.h>\\n// "é" $HOME\\nint answer() { return 300; }\\nJITOPS_EXPORT(answer);'
    inline = jitops.load_inline("inline", text, language="cpp")
    print(kernels.variant(N=4000).answer() + in_a_function("a b").variant(N=20).answer() + inline.answer())
"""


@pytest.fixture
def opened(project):
    project.write("answer.h", "#define ANSWER N\n")
    project.declare("variants={'N': int}, prebuild=[{'N': 1}]")
    return project


def write_record(file, module, *values, arch="cpu"):
    """As calls would, without their builds."""
    for n in values:
        record.append(str(file), module._declaration, (("N", str(n)),), arch)
    return file


def replayed(file, *archs):
    problems = []
    return list(map(str, replay.recipes(str(file), archs, problems))), problems


def test_what_ran_is_built_elsewhere_and_then_runs_with_no_compiler(opened, tmp_path):
    opened.write("script.py", SCRIPT)
    command, file = [sys.executable, "script.py"], tmp_path / "new folder" / "used.jsonl"
    ranks = [opened.start(command=command, env={"JITOPS_RECORD": file}) for _ in range(4)]
    assert [finish(rank).answer for rank in ranks] == [4320] * 4
    assert [json.loads(line)["module"] for line in file.read_text().splitlines()] == [
        "demo",
        "local",
        "inline",
    ]

    built = tmp_path / "built"
    from_elsewhere = ["env", "-C", "/", sys.executable, "-m", "jitops", "build", "--from", str(file)]
    result = opened.run(command=from_elsewhere, env={"JITOPS_CACHE_DIR": built, **NO_GPU})
    assert "3 built, 0 up to date, 0 failed" in result.stdout
    node = {"JITOPS_PREBUILT": built, "JITOPS_CACHE_DIR": tmp_path / "empty", **NO_TOOLS}
    assert opened.run(command=command, env=node).outcome == (4320, "hit")


@pytest.mark.parametrize("arch", GPU_ARCHS)
def test_it_builds_for_a_gpu_that_is_not_here(opened, arch):
    file = write_record(opened.root / "used.jsonl", opened.module(), 7)
    opened.cli("build", "--from", file.name, "--arch", arch, env=NO_GPU)
    assert [(r["variant"], r["arch"]) for r in opened.listing("ops.py")] == [({"N": "7"}, arch)]


def test_bad_lines_are_named_and_the_rest_is_built(opened):
    opened.write("gone.cpp", SOURCE)
    file = opened.root / "used.jsonl"
    write_record(file, jitops.Module("lost", [opened.root / "gone.cpp"], variants={"N": int}), 1)
    (opened.root / "gone.cpp").unlink()
    whole = write_record(file, opened.module(), 2).read_text()
    shipped = {"format": 1, "module": "rmsnorm", "variant": {"DTYPE": "int3"}, "arch": "cpu"}
    others = [{**shipped, "format": 2}, shipped, {**shipped, "module": "retired"}]
    file.write_text("".join(json.dumps(line) + "\n" for line in others) + whole[:-9])
    write_record(file, opened.module(), 3)
    result = opened.cli("build", "--from", file.name, succeeds=False)
    assert result.returncode == 1 and [r["variant"] for r in opened.listing()] == [{"N": "3"}]
    assert [line.removeprefix("jitops: error: used.jsonl:") for line in result.stderr.splitlines()[:5]] == [
        "1: its format is 2, and this jitops reads 1: upgrade jitops",
        "2: rmsnorm[DTYPE=int3] has gone: this jitops has no such variant",
        "3: retired[DTYPE=int3] has gone: this jitops has no such module",
        f"4: module lost has gone: there is no {opened.root}/gone.cpp",
        "5: it is cut off, or is not a line that JITOPS_RECORD wrote",
    ]


def test_a_module_has_gone_with_the_file_that_declared_it(opened):
    file = write_record(opened.root / "used.jsonl", opened.module(), 1)
    (opened.root / "ops.py").unlink()
    assert replayed(file) == ([], [f"{file}:1: module demo has gone: there is no {opened.root}/ops.py"])
    with pytest.raises(ValueError, match=r"cannot read absent\.jsonl: No such file"):
        replayed("absent.jsonl")


def test_no_damage_to_a_line_harms_the_next(opened):
    file = write_record(opened.root / "used.jsonl", opened.module(), 1, 2)
    first, second = file.read_bytes().splitlines(keepends=True)
    draw, fields = random.Random(0), json.loads(first)
    damaged = [first[:end] for end in range(1, len(first) - 1, 7)] + [b"[" * 10**5, b"\xff\0", b"null"]
    for wrong in (None, 3, "x", [], [3], {"x": 3}):
        damaged += [json.dumps({**fields, name: wrong}).encode() for name in fields]
        told = fields["declaration"]
        damaged += [json.dumps({**fields, "declaration": {**told, name: wrong}}).encode() for name in told]
    for _ in range(100):
        at = draw.randrange(len(first) - 1)
        damaged.append(first[:at] + bytes([draw.randrange(32, 256)]) + first[at + 1 : -1])
    file.write_bytes(b"\n".join([*damaged, second]))
    found, problems = replayed(file)
    assert found[-1] == "demo[N=2] for cpu" and len(problems) > len(damaged) / 2


def test_a_file_as_an_editor_saved_it(opened):
    file = write_record(opened.root / "used.jsonl", opened.module(), 1, 2)
    file.write_bytes(saved := b"\xef\xbb\xbf" + file.read_bytes().strip().replace(b"\n", b"\r\n\r\n"))
    assert write_record(file, opened.module(), 1, 2).read_bytes() == saved
    write_record(file, opened.module(), 3)
    assert replayed(file) == ([f"demo[N={n}] for cpu" for n in (1, 2, 3)], [])
    file.unlink()
    assert replayed(write_record(file, opened.module(), 1)) == (["demo[N=1] for cpu"], [])


def test_a_line_keeps_all_that_its_module_was_told_for_every_arch(opened):
    for name in ("k.cu", "k.ptx", "a.ld"):
        opened.write(name, "")
    opened.declare(
        "variants={'N': int}, include_dirs=[here / 'include', f'{here}/'], depends=[here / 'a.ld'],"
        "defines={'B': None, 'A': '\"$x\"'}, flags={'hip': ['-O1'], 'all': ['-g']}, link_flags=['-lm'],"
        "code_objects={'sm_90': [('named', here / 'k.ptx')], 'all': [here / 'k.cu']},"
        "archs=['cuda', 'gfx950']"
    )
    declaration = (module := opened.module())._declaration
    file, archs = write_record(opened.root / "used.jsonl", module, 5, arch="sm_80"), ["sm_90", "gfx950"]
    expected = [declaration.recipe((("N", "5"),), arch) for arch in archs]
    assert replay.recipes(str(file), [*archs, "cpu"], []) == expected
    assert replayed(file) == (["demo[N=5] for sm_80"], [])


def test_a_file_that_moves_with_its_tree_follows_it(opened, tmp_path):
    write_record(opened.root / "build" / "used.jsonl", opened.module(), 1)
    alone = shutil.copy(opened.root / "build" / "used.jsonl", tmp_path)
    [recipe] = replay.recipes(alone, [], [])
    assert recipe.sources[0].directory == str(opened.root)
    moved = opened.root.rename(tmp_path / "app")
    [recipe] = replay.recipes(str(moved / "build" / "used.jsonl"), [], [])
    assert (recipe.sources[0].directory, recipe.declared_in) == (str(moved), str(moved / "ops.py"))


def test_a_shipped_module_goes_by_its_name_and_skips_an_arch_that_it_lacks(tmp_path, capsys):
    file = tmp_path / "used.jsonl"
    hopper = next(d for d in registry.shipped() if d.name == "attention" and not d.supports("gfx950"))
    rope = next(d for d in registry.shipped() if d.name == "rope")
    for declaration in (hopper, rope):
        record.append(str(file), declaration, declaration.variants[0], "sm_90")
    assert "/" not in file.read_text()
    assert replay.recipes(str(file), [], []) == [d.recipe(d.variants[0], "sm_90") for d in (hopper, rope)]
    assert replayed(file, "gfx950") == ([str(rope.recipe(rope.variants[0], "gfx950"))], [])
    assert "skipping attention[KERNELS=hopper" in capsys.readouterr().err


def test_an_installed_module_is_built_as_it_is_declared_today(opened, tmp_path):
    file = write_record(tmp_path / "used.jsonl", opened.module(), 6)
    opened.declare("variants={'N': int}, defines={'TODAY': 1}")
    opened.write("demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1\n")
    opened.write("demo-1.dist-info/entry_points.txt", "[jitops.modules]\ndemo = ops:kernels\n")
    (tmp_path / "site").mkdir()
    opened.root = opened.root.rename(tmp_path / "site" / opened.root.name)
    opened.cli("build", "--from", file)
    assert opened.run("from ops import kernels; print(kernels.variant(N=6).answer())").outcome == (6, "hit")


def test_a_miss_is_recorded_where_nothing_may_be_built(opened, monkeypatch):
    monkeypatch.setenv("JITOPS_RECORD", str(file := opened.root / "used.jsonl"))
    monkeypatch.setenv("JITOPS_NO_BUILD", "1")
    with pytest.raises(jitops.NotBuiltError):
        opened.module().variant(N=9).answer()
    assert replayed(file) == (["demo[N=9] for cpu"], [])


def test_a_file_that_cannot_be_written_costs_one_warning(opened):
    code = "from ops import kernels; print(sum(kernels.variant(N=n).answer() for n in (1, 2)))"
    result = opened.run(code, env={"JITOPS_RECORD": opened.root, "PYTHONWARNINGS": "always"})
    assert result.answer == 3 and result.stderr.count("which JITOPS_RECORD names: Is a directory") == 1
