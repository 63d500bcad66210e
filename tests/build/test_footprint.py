"""An entry holds exactly while a build would read and miss the same files."""

import os
import random
import re
import shutil
import subprocess
import sys

import pytest

import jitops
from jitops.build import entry, inputs, machine, toolchains

from support import CALL, GPU_ARCHS, NO_TOOLS, SLOW_GPU_ARCHS, SOURCE, on, script, slow, with_mounts

NAMES = ["one.h", "sub/two.h", "sub/three.h", "four.h"]
FOLDERS = ["src", "a", "b", "c", "d"]


class RandomTree:
    """Headers of a few names in many folders. Each that is read adds its own words to a string."""

    def __init__(self, root, rng, computes_questions):
        self.root, self.rng, self.computes_questions = root, rng, computes_questions
        for name in NAMES:
            self.write(f"last/{name}", NAMES.index(name))
        for _ in range(3):
            self.write_any()
        (root / "src").mkdir(exist_ok=True)
        body = "".join(self.directive(name) for name in rng.sample(NAMES, 3))
        (root / "src/main.cpp").write_text(
            "#define TEXT(x) #x\n#define ASK(x) __has_include(x)\n"
            f'__attribute__((visibility("default"))) const char* trail() {{ return "trail:"\n{body}; }}\n'
        )
        (root / "link").symlink_to(rng.choice(FOLDERS))
        self.ways = {
            folder: rng.choice(["declared", "-I", "-isystem", "-iquote", "-idirafter", "@", "CPATH"])
            for folder in rng.sample([*FOLDERS[1:], "link"], 4)
        }

    def directive(self, name):
        literal = self.rng.choice([f'"{name}"', f"<{name}>"])
        spelt = self.rng.choice([literal, literal, f"TEXT({name})"])
        include = self.rng.choice(["#include {}\n", "# /**/ inc\\\nlude {}\n"]).format(spelt)
        if self.rng.random() < 0.7:
            return include
        optional = f"{name}.extra"
        asked = [f'__has_include("{optional}")', f"__has_include(<{optional}>)"]
        asked += [f"ASK(<{optional}>)", f"ASK(TEXT({optional}))"] * self.computes_questions
        return f'#if {self.rng.choice(asked)}\n"extra "\n#endif\n{include}'

    def write(self, relative, rank):
        rng, path = self.rng, self.root / relative
        lines = [
            rng.choice(["", "", "#pragma once\n", "#pragma GCC system_header\n"]),
            f'"{rng.random()} "\n',
        ]
        lines += (self.directive(name) for name in NAMES[rank + 1 :] if rng.random() < 0.5)
        if not relative.startswith("last/") and rng.random() < 0.2:
            lines.append(f"#include_next <{NAMES[rank]}>\n")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(lines))

    def write_any(self):
        rank = self.rng.randrange(len(NAMES))
        self.write(f"{self.rng.choice(FOLDERS)}/{NAMES[rank]}{self.rng.choice(['', '', '.extra'])}", rank)

    def edit(self):
        removable = [path for folder in FOLDERS for path in sorted((self.root / folder).rglob("*.h*"))]
        kind = self.rng.random()
        if kind < 0.15:
            (self.root / "link").unlink()
            (self.root / "link").symlink_to(self.rng.choice(FOLDERS))
        elif kind < 0.3 and removable:
            self.rng.choice(removable).unlink()
        elif kind < 0.45:
            self.write(f"last/{NAMES[(rank := self.rng.randrange(len(NAMES)))]}", rank)
        else:
            self.write_any()

    def module(self, arch, monkeypatch):
        def given(way):
            return [str(self.root / folder) for folder, chosen in self.ways.items() if chosen == way]

        flags = [way + path for way in ("-I", "-isystem", "-iquote", "-idirafter") for path in given(way)]
        (self.root / "flags").write_text(" ".join(f"-I{path}" for path in given("@")) + " -DANY")
        flags += [f"@{self.root}/flags", f"-idirafter{self.root}/last"]
        monkeypatch.setenv("CPATH", ":".join(given("CPATH")))
        flags = [f"-Xcompiler={flag}" if arch.startswith("sm_") else flag for flag in flags]
        return jitops.Module(
            "tree", [self.root / "src/main.cpp"], include_dirs=given("declared"), flags=flags
        )


def untraceable_compiler(tmp_path):
    return str(script(tmp_path / "untraced++", 'unset LD_PRELOAD; exec g++ "$@"'))


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 4))])
@pytest.mark.parametrize("how", ["cpu", "untraced", *SLOW_GPU_ARCHS])
def test_random_trees_and_edits_give_what_an_empty_cache_gives(tmp_path, monkeypatch, how, seed):
    arch = "cpu" if how == "untraced" else how
    if how == "untraced":
        monkeypatch.setenv("CXX", untraceable_compiler(tmp_path))
    tree = RandomTree(tmp_path / "tree", random.Random(f"{how}{seed}"), computes_questions=how != "untraced")

    def trail(cache):
        monkeypatch.setenv("JITOPS_CACHE_DIR", str(tmp_path / cache))
        try:
            return re.search(rb"trail:[^\0]*", tree.module(arch, monkeypatch).build(arch).read_bytes())[0]
        except jitops.BuildError:
            return None  # as when an #include_next finds nothing

    seen = set()
    for step in range(12):
        seen.add(result := trail("kept"))
        assert result == trail(f"empty{step}"), f"after {step} edits"
        tree.edit()
    assert len(seen - {None}) > 1


def test_files_that_the_compiler_never_looked_for_rebuild_nothing(project):
    (project.root / "answer.h").unlink()
    project.write("b/answer.h", "#define ANSWER 5\n")
    project.declare("include_dirs=[here / 'a', here / 'b', here / 'c']")
    (project.root / "a").mkdir(), (project.root / "c").mkdir()
    assert project.module().answer() == 5
    for name in ("c/answer.h", "a/other.h", "a/bits/other.h", "b/sub/answer.h", "stdint.h"):
        project.write(name, "#error\n")
    assert project.run().outcome == (5, "hit")
    project.write("a/answer.h", "#define ANSWER 6\n")
    assert project.run().outcome == (6, "built")
    (project.root / "a/answer.h").unlink()
    assert project.run().outcome == (5, "hit")


def test_a_new_header_that_hides_a_system_header_counts(project):
    project.write("answer.h", "#ifndef ANSWER\n#define ANSWER 1\n#endif\n")
    (project.root / "a").mkdir()
    project.declare("include_dirs=[here / 'a']")
    assert project.module().answer() == 1
    project.write("a/features.h", "#include_next <features.h>\n#define ANSWER 2\n")
    assert project.module().answer() == 2


@pytest.mark.parametrize("at_first", ["missing", "a file"])
def test_an_include_directory_counts_only_by_what_is_looked_for_in_it(project, at_first):
    project.write(
        "answer.h",
        "#define NAME <new.h>\n#if __has_include(NAME)\n#define ANSWER 2\n#else\n#define ANSWER 1\n#endif",
    )
    project.declare("include_dirs=[here / 'generated']")
    if at_first == "a file":
        project.write("generated", "")
    assert project.module().answer() == 1
    (project.root / "generated").unlink(missing_ok=True)
    project.write("generated/unrelated.h", "")
    assert project.module().answer() == 1 and len(project.libraries()) == 1
    project.write("generated/new.h", "")
    assert project.module().answer() == 2


@pytest.mark.parametrize(
    ("folder", "flags"), [("/usr/local/include", []), ("/usr/include/rdma", ["-I/usr/include/rdma"])]
)
def test_a_library_that_is_installed_among_the_systems_headers_counts(project, folder, flags):
    if not os.path.isdir(folder) or "CXX" in os.environ:
        pytest.skip(f"the compiler may not search {folder}")
    project.write(
        "answer.h", "#if __has_include(<mine.h>)\n#include <mine.h>\n#else\n#define ANSWER 0\n#endif"
    )
    project.declare(f"flags={flags}")
    (project.root / "installed").mkdir()
    command = [*with_mounts(f"mount --bind installed {folder}"), sys.executable, "-c", CALL]
    for value in (0, 1, 2):
        assert project.run(command=command).answer == value
        project.write("installed/mine.h", f"#define ANSWER {value + 1}\n")


def test_a_wrapper_that_resolves_links_does_not_confuse_checkouts(project, tmp_path):
    resolve = "for word; do shift; case $word in -Id*) word=-I$(realpath ${word#-I});; esac;"
    resolve += ' set -- "$@" "$word"; done'
    compiler = {"CXX": script(tmp_path / "c++", f'{resolve}; exec g++ "$@"')}
    project.write("answer.h", "#include <value.h>\n")
    project.declare("include_dirs=[here / 'a']")
    for value in (1, 2):
        project.write("a/value.h", f"#define ANSWER {value}\n")
        assert project.run(env=compiler).answer == value
        project.root = shutil.copytree(project.root, tmp_path / f"copy{value}")


def test_a_directory_that_becomes_a_header_counts(project):
    project.write("answer.h", "#include <value>\n")
    project.write("b/value", "#define ANSWER 1\n")
    (project.root / "a/value").mkdir(parents=True)
    project.declare("include_dirs=[here / 'a', here / 'b']")
    assert project.module().answer() == 1
    (project.root / "a/value").rmdir()
    project.write("a/value", "#define ANSWER 2\n")
    assert project.module().answer() == 2


COMPUTED = SOURCE.replace('#include "answer.h"', '#define HEADER "odd $name é.h"\n#include HEADER')


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_moved_tree_hits_on_a_node_with_no_compiler(project, tmp_path, is_traced):
    project.write("op.cpp", COMPUTED)
    compiler = {} if is_traced else {"CXX": untraceable_compiler(tmp_path)}
    for value, state in [(1, "built"), (2, "built"), (1, "hit")]:
        project.write("odd $name é.h", f"#define ANSWER {value}\n")
        assert project.run(env=compiler).outcome == (value, state)
    project.root = project.root.rename(tmp_path / "moved")
    assert project.run(env=NO_TOOLS).outcome == (1, "hit")
    project.write("odd $name é.h", "#define ANSWER 3\n")
    assert "is not built" in project.run(env=NO_TOOLS, succeeds=False).stderr


@pytest.mark.parametrize("arch", ["cpu", *GPU_ARCHS])
def test_nothing_of_the_toolchain_or_the_machine_is_in_a_footprint(project, arch):
    """A node has neither the builder's compiler nor its system headers."""
    source = project.write("op.cu", f"#include <vector>\n{SOURCE}")
    kernel = project.write("kernel.cu", 'extern "C" __global__ void nothing() {}')
    listed = subprocess.check_output(
        [*toolchains.find("cpu").host, "-M", "-xc++", "-includestdio.h", os.devnull]
    )
    flags = {"cpu": ["-I" + os.path.dirname(re.search(rb"\S+/stdio\.h", listed)[0].decode())]}
    library = jitops.Module("own", [source], code_objects=[kernel], flags=flags).build(arch)
    footprint = entry.read(str(library.parent)).footprint
    labels = [*footprint.headers, *footprint.others, *footprint.absent]
    roots = {label.partition("/")[0] for label in labels if not label.startswith("/usr/local/include")}
    assert roots == {"d0", "jitops"}


@pytest.mark.slow
@pytest.mark.parametrize("arch", GPU_ARCHS)
@pytest.mark.parametrize("role", ["sources", "code_objects"])
def test_what_one_pass_of_a_gpu_compiler_asks_for_counts(project, tmp_path, arch, role):
    on_device = "(defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__))"
    source = project.write(
        "op.cu",
        f"#define ASK(x) __has_include(x)\n#if {on_device}\n#if ASK(<device/new.h>)\n#endif\n"
        "#else\n#include <host.h>\n#endif\n",
    )
    files = {"sources": [project.write("empty.cpp", "")], role: [source]}
    module = jitops.Module("passes", **files, flags=[f"-I{project.root}/outside"])
    edits = [("host.h", ""), ("device/new.h", ""), *[("host.h", "// edited")] * (role == "sources")]
    for count, (name, text) in enumerate(edits, 1):
        project.write(f"outside/{name}", text)
        module.build(arch)
        assert len(project.libraries()) == count


def test_an_untraceable_compiler_says_what_it_cannot_follow(project, tmp_path):
    project.write("answer.h", '#define NAME "new.h"\n#if __has_include(NAME)\n#endif\n#define ANSWER 1\n')
    assert "could not be traced" not in project.run().stderr
    assert "could not be traced" in project.run(env={"CXX": untraceable_compiler(tmp_path)}).stderr


@pytest.mark.toolchain("cuda")
def test_an_untraceable_nvcc_is_followed_by_its_depfiles(project, tmp_path, monkeypatch):
    script(tmp_path / "cuda/bin/nvcc", f'unset LD_PRELOAD; exec {toolchains.find("cuda").compiler[0]} "$@"')
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    project.write("answer.h", "#include <value.h>\n")
    project.declare("include_dirs=[here / 'a', here / 'b']")
    (project.root / "a").mkdir()
    for count, folder in enumerate("bba", 1):
        project.write(f"{folder}/value.h", f"#define ANSWER {count}\n")
        assert project.module().build("sm_90") == project.module().build("sm_90")
        assert len(project.libraries()) == count


def test_ccache_serves_no_object_whose_header_is_now_hidden(project, tmp_path, missing):
    if not shutil.which("ccache"):
        missing("ccache is not installed")
    project.write("answer.h", "#include <value.h>\n")
    project.declare("include_dirs=[here / 'a', here / 'b']")
    (project.root / "a").mkdir()
    environment = {"JITOPS_COMPILER_LAUNCHER": "ccache", "CCACHE_DIR": tmp_path / "ccache"}
    environment["CCACHE_SLOPPINESS"] = "include_file_ctime,include_file_mtime"
    for value, folder in enumerate("ba"):
        project.write(f"{folder}/value.h", f"#define ANSWER {value}\n")
        assert project.run(env=environment).outcome == (value, "built")


def archive(project, name, value):
    source = project.write("external.cpp", f"int external() {{ return {value}; }}")
    (project.root / name).parent.mkdir(exist_ok=True)
    command = f"c++ -fPIC -c {source.name} && ar rc {name} external.o"
    subprocess.run(command, shell=True, cwd=project.root, check=True)


def test_an_archive_counts_where_it_exists(project):
    project.write("answer.h", "int external();\n#define ANSWER external()\n")
    project.declare("link_flags=[f'-L{here}/a', f'-L{here}/b', '-lexternal']")
    for value, name in enumerate(["b/libexternal.a", "b/libexternal.a", "a/libexternal.a"]):
        archive(project, name, value)
        assert project.module().answer() == value
    shutil.rmtree(project.root / "a"), shutil.rmtree(project.root / "b")
    assert project.run(env=NO_TOOLS).outcome == (2, "hit")
    assert "cannot find -lexternal" in project.run(succeeds=False).stderr


def test_which_library_the_link_picks_counts(project, monkeypatch):
    project.write("answer.h", "int external();\n#define ANSWER external()\n")
    project.declare("link_flags=['-lexternal']")
    for value, folder in enumerate("ab"):
        archive(project, f"{folder}/libexternal.a", value)
        monkeypatch.setenv("LIBRARY_PATH", str(project.root / folder))
        assert project.module().answer() == value
    for value, folder in enumerate("ab"):
        project.write("b/libexternal.so", f"INPUT({project.root}/{folder}/libexternal.a)")
        assert project.module().answer() == value


def test_a_large_archive_counts_though_no_hit_reads_it(project, monkeypatch):
    project.write("answer.h", "int external();\n#define ANSWER external()\n")
    project.declare("link_flags=[f'{here}/libexternal.a']")
    project.write("padding", bytes(5 << 20))
    hashed, read = [], inputs.read
    monkeypatch.setattr(inputs, "read", lambda path: hashed.append(path) or read(path))
    for value in (1, 2):
        archive(project, "libexternal.a", value)
        subprocess.run(["ar", "r", "libexternal.a", "padding"], cwd=project.root, check=True)
        assert project.module().answer() == project.module().answer() == value == len(project.libraries())
    assert not [path for path in hashed if path.endswith(".a")]


@pytest.mark.parametrize("launcher", ["", "ccache"])
@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["@{0}/outer"], "-DANSWER={}"),
        (["-Wp,@{0}/inner"], "-DANSWER={}"),
        (["-specs={0}/inner"], "*cpp:\n+ -DANSWER={}\n\n"),
        (["-imacros", "{0}/inner"], "#define ANSWER {}\n"),
    ],
    ids=["nested response file", "preprocessor's response file", "specs", "imacros"],
)
def test_a_file_that_flags_name_counts(project, tmp_path, monkeypatch, missing, launcher, flags, text):
    if launcher and not shutil.which(launcher):
        missing("ccache is not installed")
    monkeypatch.setenv("JITOPS_COMPILER_LAUNCHER", launcher)
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    project.write("answer.h", "")
    project.write("outer", f"@{project.root}/inner")
    project.declare(f"flags={[flag.format(project.root) for flag in flags]}")
    for value in (1, 2, 1):
        project.write("inner", text.format(value))
        assert project.module().answer() == value
    assert len(project.libraries()) == 2


@pytest.mark.parametrize(("arch", "flag"), [on("cuda", "sm_90", "--options-file="), on("hip", "gfx950", "@")])
def test_a_gpu_compilers_file_of_options_counts(project, arch, flag):
    project.write("answer.h", "")
    project.declare(f"flags=[f'{flag}{{here}}/options']")
    for value in (1, 2):
        project.write("options", f"-DANSWER={value}")
        project.module().build(arch)
    assert len(project.libraries()) == 2


def test_what_the_assembler_embeds_counts(project):
    project.write(
        "answer.h",
        f'asm(".section .rodata; .hidden table; table: .incbin \\"{project.root}/table\\"; .text");\n'
        'extern "C" const char table[];\n#define ANSWER table[0]\n',
    )
    for value in (1, 2):
        project.write("table", bytes([value]))
        assert project.module().answer() == value


@pytest.mark.parametrize("edited", ["outer", "inner", "value"])
def test_a_wrapper_counts_with_what_it_runs_and_reads(project, monkeypatch, edited):
    project.write("answer.h", "#define ANSWER (OUTER + INNER + VALUE)\n")

    def write(name, number):
        root = project.root
        count = f"n=$(cat {root}/runs); echo $((n + 1)) > {root}/runs"
        texts = {
            "outer": f'{count}; exec {root}/inner -DOUTER={number} "$@"',
            "inner": f'exec g++ -DINNER={number} -DVALUE=$(tail -n1 {root}/value) "$@"',
        }
        return script(root / name, texts.get(name, number))

    project.write("runs", "0")
    monkeypatch.setenv("CXX", str(write("outer", 0)))
    write("inner", 0), write("value", 0)
    assert [project.module().answer(), project.module().answer(), len(project.libraries())] == [0, 0, 1]
    write(edited, 1)
    assert project.module().answer() == 1


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the flag is x86's")
@pytest.mark.parametrize("where", ["flags", "response file", "CXX"])
def test_code_for_the_native_processor_runs_on_no_other(project, monkeypatch, capfd, where):
    options = project.write("options", "-march=native")
    project.declare(
        f"flags={ {'flags': ['-march=native'], 'response file': [f'@{options}']}.get(where, []) }"
    )
    monkeypatch.setenv("CXX", "g++ -march=native" if where == "CXX" else "g++")
    assert project.module().answer() == 1 and "native processor" in capfd.readouterr().err
    monkeypatch.setenv("JITOPS_NO_BUILD", "1")
    assert project.module().answer() == 1 and machine.processor()
    monkeypatch.setattr(machine, "processor", lambda: ["another"])
    with pytest.raises(jitops.NotBuiltError):
        project.module().answer()


def test_a_hit_reads_each_file_once_however_many_edits_came_before(project, monkeypatch):
    project.write("answer.h", "#include <chosen.h>\n")
    project.declare("flags=[f'-I{here}/a']")
    for edit in range(4):
        project.write(f"a/value{edit // 2}.h", f"#define ANSWER {edit}\n")
        project.write("a/chosen.h", f'#include "value{edit // 2}.h"\n')
        assert project.module().answer() == edit
    project.write("a/chosen.h", '#include "value0.h"\n')
    assert project.module().answer() == 1

    hashed, manifests, read, read_entry = [], [], inputs.read, entry.read
    monkeypatch.setattr(inputs, "read", lambda path: hashed.append(path) or read(path))
    monkeypatch.setattr(entry, "read", lambda path: manifests.append(path) or read_entry(path))
    assert project.module().answer() == 1
    assert (
        len(manifests) == 1 and len(hashed) == len(set(hashed)) and f"{project.root}/a/value1.h" not in hashed
    )


@pytest.mark.parametrize(
    "damage", [b"", b"[]", b'{"format": 1, "headers": 7}', b'{"format": 1, "headers": [7]}']
)
def test_a_damaged_index_costs_one_build(project, damage):
    project.module().build("cpu")
    [record] = project.cache.glob("cpu/index/*/*")
    record.write_bytes(damage)
    assert [project.run(CALL).outcome for _ in range(2)] == [(1, "built"), (1, "hit")]
    assert len(project.libraries()) == 1


def test_a_library_that_was_cleaned_away_does_not_stand_in_for_its_successor(project, monkeypatch):
    project.write("answer.h", "")
    monkeypatch.setenv("CXX", str(script(project.root / "cxx", 'exec g++ -DANSWER=${UNSEEN:-0} "$@"')))
    for value in (1, 2, 3):
        monkeypatch.setenv("UNSEEN", str(value))
        shutil.rmtree(project.cache, ignore_errors=True)
        assert project.module().answer() == value
