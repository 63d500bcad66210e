"""Forks and signals during a build."""

import signal
import sys

import pytest

from support import CALL, finish, is_running, wait_until

BUILD = [sys.executable, "-m", "jitops", "build", "ops.py", "--arch", "cpu"]
IN_A_THREAD = """
import os, sys, threading, time
from ops import kernels
thread = threading.Thread(target=lambda: print(kernels.answer(), flush=True))
thread.start()
"""
ONCE_COMPILING = IN_A_THREAD + "while not os.path.exists('started'): time.sleep(0.01)\n"


@pytest.fixture
def scratch(tmp_path):
    (path := tmp_path / "scratch").mkdir()
    return path


@pytest.fixture
def _hangups_reach_children():
    """Under nohup they would inherit that SIGHUP is ignored. A handler is not inherited."""
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.usefixtures("_hangups_reach_children")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda n: n.name)
@pytest.mark.parametrize("how", ["command", "thread"])
def test_a_signal_leaves_no_compiler_and_no_files(project, scratch, how, number):
    environment = {**project.gated_compiler(), "TMPDIR": scratch}
    builder = project.start(IN_A_THREAD, command=BUILD if how == "command" else None, env=environment)
    compiler = project.await_compiler()
    builder.send_signal(number)
    assert finish(builder, succeeds=False).returncode == -number
    if how == "thread" or number == signal.SIGKILL:
        wait_until(lambda: not list(scratch.iterdir()))
    assert list(scratch.iterdir()) == [] == project.libraries()
    wait_until(lambda: not is_running(compiler))


@pytest.mark.parametrize("first", ["kernels.answer()", "jitops.dtypes", "kernels.build('cpu')"])
def test_a_child_that_is_forked_during_a_first_call_can_make_its_own(project, first):
    project.module().build("cpu")
    # The first import is slowed, so that the fork comes in the middle of it. A stand-in torch is quick.
    project.write("torch.py", "def __getattr__(name): return 0\ndevice = dtype = type('Any', (), {})")
    code = f"""
import os, signal, sys, threading, time, jitops
from ops import kernels
importing = threading.Event()
def slow(event, arguments):
    if event == "exec" and threading.current_thread().name == "first" and not importing.is_set():
        importing.set(), time.sleep(0.3)
sys.addaudithook(slow)
threading.Thread(target=lambda: {first}, name="first").start()
assert importing.wait(30)
if not os.fork():
    signal.alarm(30)
    {first}
    os._exit(0)
print(os.wait()[1])
"""
    assert project.run(code).answer == 0


def test_output_that_nobody_reads_any_more_spares_no_compiler(project, scratch):
    project.declare("variants={'N': range(40)}")
    stall = 'if grep -q "N 0" jitops_defines.h; then echo $$ > "$P/started"; sleep 200; fi; exit 1'
    environment = {**project.compiler(before=stall), "TMPDIR": scratch}
    builder = project.start(command=[*BUILD, "-j4"], env=environment)
    compiler = project.await_compiler()
    builder.kill()
    finish(builder, succeeds=False)
    wait_until(lambda: not list(scratch.iterdir()))
    wait_until(lambda: not is_running(compiler), seconds=30)


def test_a_thread_that_blocks_every_signal_can_build(project):
    blocked = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n"
    assert project.run(blocked + CALL).outcome == (1, "built")


def test_a_childs_exit_leaves_the_parents_build_and_lock_alone(project, scratch):
    code = ONCE_COMPILING + "if not os.fork(): sys.exit()\nos.wait(); print('exited', flush=True)"
    builder = project.start(code, env={**project.gated_compiler(), "TMPDIR": scratch})
    assert builder.stdout.readline() == "exited\n"
    waiter = project.start(env=project.gated_compiler())
    assert "waiting" in waiter.stderr.readline()
    project.write("go", "")
    assert finish(builder).answer == 1 and finish(waiter).outcome == (1, "hit")


def test_a_child_keeps_neither_the_lock_nor_the_compiler_of_a_killed_parent(project, scratch):
    code = ONCE_COMPILING + "if not os.fork(): print('forked', flush=True); input(); os._exit(0)"
    builder = project.start(code, env={**project.gated_compiler(), "TMPDIR": scratch}, stdin=-1)
    assert builder.stdout.readline() == "forked\n"
    builder.kill()
    wait_until(lambda: not list(scratch.iterdir()))
    assert project.run(CALL).stderr == "jitops: compiling demo for cpu\n"
    builder.stdin.write("\n")
    finish(builder, succeeds=False)


def test_a_child_waits_for_the_build_that_its_parent_began(project):
    code = ONCE_COMPILING + "if not os.fork(): print(kernels.answer(), flush=True); os._exit(0)\nos.wait()"
    builder = project.start(code, env=project.gated_compiler())
    assert "compiling" in builder.stderr.readline() and "waiting" in builder.stderr.readline()
    project.write("go", "")
    assert "".join(finish(builder).stdout.split()) == "11"
