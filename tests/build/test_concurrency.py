"""Builders that race, die or lose their cache."""

import os
import shutil
import signal
import sys

import pytest

from support import CALL, DATA, Project, compile_shared, finish, is_running, wait_until


def test_eight_processes_compile_once_and_waiters_say_why(project):
    compiler = project.gated_compiler()
    processes = [project.start(env=compiler) for _ in range(8)]
    first_lines = sorted(process.stderr.readline() for process in processes)
    project.write("go", "")
    assert [finish(process).answer for process in processes] == [1] * 8
    waiting = "jitops: waiting for another process or thread that is building demo for cpu\n"
    assert first_lines == ["jitops: compiling demo for cpu\n", *[waiting] * 7]
    assert len((project.root / "started").read_text().split()) == 1


def test_eight_threads_compile_once(project):
    result = project.run("""
from concurrent.futures import ThreadPoolExecutor
from ops import kernels
print(sum(ThreadPoolExecutor(8).map(lambda _: kernels.answer(), range(8))))
""")
    assert result.answer == 8 and result.stderr.count("jitops: compiling") == 1


def test_eight_ranks_under_torchrun_compile_once(project):
    project.write("main.py", "import os; from ops import kernels; os.write(1, b'%d\\n' % kernels.answer())")
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = project.run(
        command=[sys.executable, "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=8", "main.py"]
    )
    assert result.stdout.split() == ["1"] * 8 and result.stderr.count("jitops: compiling") == 1


def test_a_stalled_build_holds_up_no_other_module(project, tmp_path):
    stalled = project.start(env=project.gated_compiler())
    project.await_compiler()
    other = Project(tmp_path / "other", project.cache, name="other")
    other.set_answer(2)
    assert other.run().outcome == (2, "built")
    project.write("go", "")
    assert finish(stalled).answer == 1


def test_a_waiter_takes_over_from_a_killed_builder(project, tmp_path):
    builder = project.start(env={**project.gated_compiler(), "TMPDIR": tmp_path})
    project.await_compiler()
    waiter = project.start()
    assert "waiting" in waiter.stderr.readline()
    assert project.listing() == []
    builder.kill()
    assert finish(waiter).outcome == (1, "built")
    project.write("go", "")
    finish(builder, succeeds=False)
    assert len(project.libraries()) == 1


def test_a_waiter_does_not_wait_for_ever(project):
    compiler = project.gated_compiler()
    stalled = project.start(env=compiler)
    project.await_compiler()
    impatient = f"from jitops.build import builder; builder.PATIENCE_SECONDS = 0.1\n{CALL}"
    result = project.run(impatient, env={**compiler, "GATE_IS_OPEN": 1})
    assert result.outcome == (1, "built") and "still locked" in result.stderr
    # The first builder now loses the race to rename.
    project.write("go", "")
    assert finish(stalled).answer == 1
    assert len(project.libraries()) == 1


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["terminal", "notebook"])
def test_ctrl_c_leaves_no_compiler_and_no_files(project, tmp_path, send):
    (scratch := tmp_path / "scratch").mkdir()
    code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{CALL}"
    builder = project.start(code, env={**project.gated_compiler(), "TMPDIR": scratch}, start_new_session=True)
    compiler = project.await_compiler()
    send(builder.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in finish(builder, succeeds=False).stderr
    wait_until(lambda: not is_running(compiler))
    assert project.libraries() == [] and list(scratch.iterdir()) == []
    assert project.run().outcome == (1, "built")


@pytest.mark.parametrize("fault", ["ENOSYS", "ENOLCK", "ESTALE", "ESTALE after renaming"])
def test_a_file_system_without_locks_and_with_stale_handles(project, tmp_path, fault):
    shim = compile_shared(DATA / "faulty_file_system.c", tmp_path / "shim.so", "-ldl")
    environment = {"LD_PRELOAD": shim, "FAULT": fault, **project.gated_compiler()}
    processes = [project.start(env=environment) for _ in range(3)]
    assert all("compiling" in process.stderr.readline() for process in processes)
    project.write("go", "")
    assert [finish(process).answer for process in processes] == [1] * 3
    assert len(project.libraries()) == 1
    assert project.run(env=environment).outcome == (1, "hit")


@pytest.mark.parametrize("how", ["clean", "delete"])
def test_losing_the_cache_harms_neither_builders_nor_runners(project, how):
    def lose_cache():
        project.cli("clean") if how == "clean" else shutil.rmtree(project.cache)

    process = project.start(
        f"{CALL}; print(end='', flush=True); input(); print(kernels.answer())",
        env=project.gated_compiler(),
        stdin=-1,
    )
    project.await_compiler()
    lose_cache()
    project.write("go", "")
    assert process.stdout.readline() == "1\n"
    lose_cache()
    process.stdin.write("\n")
    assert finish(process).answer == 1


@pytest.mark.parametrize("include", ['"answer.h"', "COMPUTED"])
@pytest.mark.parametrize("undone", [False, True])
def test_an_edit_during_the_build_is_not_filed_under_the_old_digest(project, include, undone):
    source = (project.root / "op.cpp").read_text()
    project.write("op.cpp", '#define COMPUTED "answer.h"\n' + source.replace('"answer.h"', include))
    once = '[ -e "$P/{0}" ] || {{ touch "$P/{0}"; echo "#define ANSWER {0}" > "$P/answer.h"; }}'
    compiler = project.compiler(before=once.format(2), after=once.format(1) if undone else "")
    result = project.run(env=compiler)
    assert result.answer == (1 if undone else 2) and "changed while it was compiled" in result.stderr
    project.set_answer(1)
    assert project.run(env=compiler).outcome == (1, "hit" if undone else "built")


def test_endless_edits_end_in_an_error(project):
    result = project.run(env=project.compiler(after='echo >> "$P/answer.h"'), succeeds=False)
    assert "its files changed during each of 4 tries" in result.stderr and project.libraries() == []
