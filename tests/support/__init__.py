"""What the loader's tests share: a small real project, and real processes that use it."""

import ctypes
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jitops

REPOSITORY = Path(__file__).parents[2]
DATA = REPOSITORY / "tests" / "data"
TIMEOUT = 240
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}

SOURCE = """\
#include <jitops/op.h>
#include "answer.h"
int answer() { return ANSWER; }
JITOPS_EXPORT(answer);
"""
DECLARATION = """\
from pathlib import Path
import jitops
here = Path(__file__).parent
kernels = jitops.Module({name!r}, sources=[here / "op.cpp"], {options})
"""
NO_TOOLS = {"PATH": "/nowhere", "CXX": None}
CALL = "from ops import kernels; print(kernels.answer())"


def on(backend, *values):
    return pytest.param(*values, marks=pytest.mark.toolchain(backend))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


GPU_ARCHS = [on("cuda", "sm_90"), on("hip", "gfx950")]
SLOW_GPU_ARCHS = [pytest.param(*each.values, marks=[*each.marks, pytest.mark.slow]) for each in GPU_ARCHS]


def wait_until(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def with_mounts(commands):
    """The start of a command that runs after these shell commands, with mounts of its own."""
    probe = ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/tmp"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("cannot mount a file system here")
    return ["unshare", "-rm", "sh", "-ec", f'{commands}; exec "$@"', "sh"]


def write_guide(project, page):
    """The examples in a page that begin with a comment that names their file."""
    for content, name in re.findall(r"```\w+\n((?://|#) (\S+)\n.*?)```", page.read_text(), re.DOTALL):
        project.write(name, content)


def obey_permissions():
    """For preexec_fn: makes file modes bind root too."""
    drop_capability, dac_override = 24, 1
    ctypes.CDLL(None).prctl(drop_capability, dac_override, 0, 0, 0)


def make_read_only(top):
    for path in [top, *top.rglob("*")]:
        path.chmod(path.stat().st_mode & ~0o222)


def snapshot(top):
    return {path: path.stat().st_mtime_ns for path in [top, *top.rglob("*")]}


def compile_shared(source, output, *flags):
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", output, *flags], check=True)
    return output


class Project:
    def __init__(self, root, cache, name="demo"):
        self.root, self.cache = root, cache
        self.write("op.cpp", SOURCE)
        self.set_answer(1)
        self.declare(name=name)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def set_answer(self, value):
        self.write("answer.h", f"#define ANSWER {value}\n")

    def declare(self, options="", name="demo"):
        self.write("ops.py", DECLARATION.format(name=name, options=options))

    def module(self):
        """Declared afresh in this process."""
        return runpy.run_path(str(self.root / "ops.py"))["kernels"]

    def start(self, code=CALL, *, command=None, env=None, **options):
        # Without bytecode files, which would hide an edit of ops.py within one second.
        paths = [str(Path(jitops.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        base = {
            "JITOPS_CACHE_DIR": self.cache,
            "PYTHONDONTWRITEBYTECODE": 1,
            "PYTHONPATH": os.pathsep.join(paths),
        }
        merged = {
            name: str(value)
            for name, value in {**os.environ, **base, **(env or {})}.items()
            if value is not None
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            command or [sys.executable, "-c", code], cwd=self.root, env=merged, **pipes, **options
        )

    def run(self, code=CALL, *, succeeds=True, **options):
        return finish(self.start(code, **options), succeeds=succeeds)

    def cli(self, *arguments, **options):
        return self.run(command=[sys.executable, "-m", "jitops", *map(str, arguments)], **options)

    def listing(self, *arguments, **options):
        return json.loads(self.cli("list", "--json", *arguments, **options).stdout)

    def libraries(self):
        return sorted(self.cache.glob("*/*/*/*.so"))

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.root, text=True).strip()

    def commit(self):
        if not (self.root / ".git").exists():
            self.git("init", "-q")
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", "change")
        return self.git("rev-parse", "HEAD")

    def compiler(self, before="", after="", version=None):
        """The real C++ compiler, in a script that runs shell commands around each compilation."""
        real = shlex.quote(shutil.which("g++") or shutil.which("c++"))
        identify = f"echo {version}; exit" if version else f'exec {real} "$@"'
        script = self.root.parent / "cxx"
        script.write_text(
            f'#!/bin/sh\nP={shlex.quote(str(self.root))}\ncase " $* " in\n*" --version "*) {identify};;\n'
            f'*" -c "*) {before or ":"}\n{real} "$@" || exit\n{after or ":"};;\n*) exec {real} "$@";;\nesac\n'
        )
        script.chmod(0o755)
        return {"CXX": script}

    def gated_compiler(self):
        """One that notes its process in `started`, then waits for a file called `go`."""
        wait = 'while [ ! -e "$P/go" ] && [ -z "$GATE_IS_OPEN" ]; do sleep 0.02; done'
        return self.compiler(before=f'echo $$ >> "$P/started"; {wait}')

    def await_compiler(self):
        started = self.root / "started"
        wait_until(lambda: started.exists() and started.read_text().endswith("\n"))
        return int(started.read_text().split()[0])


class Finished(subprocess.CompletedProcess):
    @property
    def answer(self):
        return int(self.stdout.split()[-1])

    @property
    def compiled(self):
        return "jitops: compiling" in self.stderr

    @property
    def outcome(self):
        return self.answer, "built" if self.compiled else "hit"


def finish(process, *, succeeds=True, timeout=TIMEOUT):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert succeeds is None or (process.returncode == 0) == succeeds, stdout + stderr
    return Finished(process.args, process.returncode, stdout, stderr)
