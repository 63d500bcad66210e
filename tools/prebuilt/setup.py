"""The wheel is a bundle and nothing else. It takes its version from the jitops that exported it."""

import json
import shutil
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

BUNDLE = "jitops_prebuilt"


class Binary(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class WithoutEarlierExports(build_py):
    def run(self) -> None:
        shutil.rmtree(Path(self.build_lib, BUNDLE), ignore_errors=True)
        super().run()


listings = (json.loads(path.read_bytes()) for path in Path(BUNDLE).glob("*/*.json"))
versions = {library["jitops"] for listing in listings for library in listing["libraries"]}
if len(versions) != 1:
    raise SystemExit(f"run `jitops export --all` into an empty folder {Path(BUNDLE).absolute()} first")
[version] = versions

setup(
    version=version,
    install_requires=[f"jitops=={version}"],
    distclass=Binary,
    cmdclass={"bdist_wheel": AnyPython, "build_py": WithoutEarlierExports},
)
