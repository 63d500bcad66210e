"""What pyproject.toml cannot say: the launcher and the tracer, and the commit stamp of a wheel or sdist."""

import subprocess
import sysconfig
from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist


def stamp_commit(tree: str) -> None:
    # A build from an sdist has no repository, and inherits the sdist's stamp.
    if Path(".git").exists():
        head = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=False)
        if head.returncode == 0:
            Path(tree, "jitops", ".jitops-commit").write_text(head.stdout)


class StampedBuild(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            stamp_commit(self.build_lib)


class StampedSdist(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        stamp_commit(base_dir)


# Free-threaded Python has no limited API, so there the launcher is built for that version alone.
is_limited = not sysconfig.get_config_var("Py_GIL_DISABLED")

launcher = Extension(
    "jitops._launcher",
    sources=sorted(glob("csrc/python/*.c") + glob("csrc/runtime/*.c")),
    depends=[*sorted(glob("csrc/python/*.h") + glob("csrc/runtime/*.h")), "csrc/include/jitops/abi.h"],
    include_dirs=["csrc/include"],
    define_macros=[("Py_LIMITED_API", "0x030A0000")] if is_limited else [],
    extra_compile_args=["-O2", "-g0", "-fvisibility=hidden"],
    libraries=["dl", "pthread"],
    py_limited_api=is_limited,
)

# No Python module, but a plain library that is preloaded into compilers.
tracer = Extension(
    "jitops._tracer",
    sources=["csrc/tracer/tracer.c"],
    extra_compile_args=["-O2", "-g0", "-fvisibility=hidden"],
    py_limited_api=is_limited,
)

setup(
    packages=[*find_packages(include=["jitops", "jitops.*"]), "jitops.csrc"],
    ext_modules=[launcher, tracer],
    cmdclass={"build_py": StampedBuild, "sdist": StampedSdist},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if is_limited else {},
)
