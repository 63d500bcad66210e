"""Containers, clusters and shared caches."""

import errno
import os
import resource
import shlex
import sys

import pytest

import jitops
from jitops.build import entry, publish

from support import CALL, compile_shared, obey_permissions, script, with_mounts

BUILD = ["build", "ops.py", "--arch", "cpu"]


def test_a_user_with_no_home_and_no_name(project, tmp_path):
    (tmp_path / "nobody.c").write_text("int getuid(void) { return 1000910000; }")
    nobody = dict.fromkeys(["HOME", "USER", "LOGNAME", "XDG_CACHE_HOME", "JITOPS_CACHE_DIR"])
    nobody["LD_PRELOAD"] = compile_shared(tmp_path / "nobody.c", tmp_path / "nobody.so")
    assert "no home directory to keep the cache in: set JITOPS_CACHE_DIR" in (
        project.run(env=nobody, succeeds=False).stderr
    )
    project.commit()
    project.module().build("cpu")
    assert project.run(env={**nobody, "JITOPS_PREBUILT": project.cache}).outcome == (1, "hit")
    assert len(project.listing(env={**nobody, "JITOPS_PREBUILT": project.cache})) == 1
    assert not list(project.root.glob("~*"))


@pytest.mark.parametrize(("mode", "umask"), [(0o2775, 0o022), (0o770, 0o077), (0o1777, 0o022)])
def test_a_cache_that_others_may_write_stays_so(project, mode, umask):
    project.cache.mkdir()
    project.cache.chmod(mode)
    project.commit()
    project.run(umask=umask)
    project.set_answer("undeclared")
    project.run(umask=umask, succeeds=False)
    shared = mode & 0o072 | (mode & 0o005 if mode & 0o002 else 0)
    for path in project.cache.rglob("*"):
        needed = shared if path.is_dir() else shared & (0o066 if path.suffix in (".lock", ".log") else 0o044)
        assert path.stat().st_mode & needed == needed, path


def test_a_private_cache_stays_private(project):
    project.cache.parent.chmod(0o1777)
    project.run(umask=0o077)
    assert not any(path.stat().st_mode & 0o077 for path in [project.cache, *project.cache.rglob("*")])


def test_the_folder_that_cannot_be_written_is_named(project):
    (project.cache / "cpu").mkdir(0o555, parents=True)
    result = project.run(preexec_fn=obey_permissions, succeeds=False)
    assert f"cannot write to {project.cache}/cpu: Permission denied" in result.stderr


def test_a_cache_that_is_mounted_noexec_is_named_as_the_cause(project):
    project.cache.mkdir()
    mounted = with_mounts(f"mount -t tmpfs -o noexec none {shlex.quote(str(project.cache))}")
    for arguments in (["-c", CALL], ["-m", "jitops", "doctor"]):
        result = project.run(command=[*mounted, sys.executable, *arguments], succeeds=False)
        assert "mounted noexec (point JITOPS_CACHE_DIR" in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("membership", "file", "content", "jobs"),
    [
        ("0::/", "memory.max", 1 << 30, 1),
        ("0::/slurm/job/step", "slurm/job/memory.max", 1 << 30, 1),
        ("4:memory:/slurm/job", "memory/slurm/job/memory.limit_in_bytes", 1 << 30, 1),
        ("0::/pod", "pod/cpu.max", "150000 100000", 2),
        ("0::/pod", "other/memory.max", 1 << 30, 3),
        ("0::/pod", "pod/memory.max", "max", 3),
    ],
)
def test_jobs_obey_the_limits_of_a_cgroup(project, membership, file, content, jobs):
    project.write("membership", f"{membership}\n")
    project.write("meminfo", f"MemAvailable: {3 << 20} kB\n")
    project.write(f"cgroups/{file}", f"{content}\n")
    mounted = with_mounts(
        "mount --bind cgroups /sys/fs/cgroup; mount --bind membership /proc/$$/cgroup; "
        "mount --bind meminfo /proc/meminfo"
    )
    code = "import os; os.sched_getaffinity = lambda _: range(64)\n"
    code += "from jitops.build import ninja; print(ninja.default_jobs())"
    assert project.run(command=[*mounted, sys.executable, "-c", code], env={"MAX_JOBS": None}).answer == jobs


@pytest.mark.parametrize("seconds", [0.2, 1e9])
def test_a_rivals_entry_that_nfs_hides_is_awaited_or_passed_by(project, monkeypatch, seconds):
    """A client that has cached a miss loses the rename, and yet does not see what it lost to."""
    rivals = str(project.module().build("cpu").parent)
    slept, lexists, read = [], os.path.lexists, entry.read

    def is_hidden(path):
        return path == rivals and sum(slept) < seconds

    def read_unless_hidden(path):
        if is_hidden(path):
            raise FileNotFoundError(errno.ENOENT, path)
        return read(path)

    monkeypatch.setattr(os.path, "lexists", lambda path: lexists(path) and not is_hidden(path))
    monkeypatch.setattr(entry, "read", read_unless_hidden)
    monkeypatch.setattr(publish.time, "sleep", slept.append)
    assert project.module().answer() == 1
    assert len(project.libraries()) == (1 if seconds < 1 else 2) and sum(slept) < 10


def test_more_libraries_than_descriptors(project, tmp_path):
    # So many real compilations would only take time.
    touch = "while [ $# -gt 0 ]; do case $1 in -o|-MF) : >$2;; esac; shift; done"
    project.declare("variants={'N': range(40)}")
    result = project.cli(
        *BUILD,
        env={"CXX": script(tmp_path / "c++", touch)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)),
    )
    assert "40 built" in result.stdout


@pytest.mark.parametrize("descriptors", [[1], [0, 1, 2]])
def test_a_build_with_closed_streams(project, descriptors):
    project.cli(*BUILD, preexec_fn=lambda: [os.close(each) for each in descriptors])
    assert project.run().outcome == (1, "hit")


def test_a_deleted_working_directory(project, monkeypatch, tmp_path):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert project.module().answer() == 1
    with pytest.raises(ValueError, match="cpp' is relative, and the working directory has been deleted"):
        jitops.Module("demo", ["op.cpp"])
    monkeypatch.setenv("JITOPS_CACHE_DIR", "cache")
    with pytest.raises(jitops.Error, match="'cache' is relative, and the working directory has been deleted"):
        project.module().answer()


def test_text_outside_ascii_in_an_ascii_locale(project):
    project.write("answer.h", "#define ANSWER (10 * sizeof(DEFINED) + sizeof(FLAGGED))\n")
    project.declare(r"""defines={"DEFINED": '"\u00b5"'}, flags=['-DFLAGGED="\u20ac"']""")
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0}
    assert project.run(env=locale).outcome == (34, "built") and project.run().outcome == (34, "hit")
