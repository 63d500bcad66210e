"""The wheel is a bundle and nothing else. It takes its version from the jitops that exported it."""

import json
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel

BUNDLE = "jitops_prebuilt"


class Binary(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


listings = (json.loads(path.read_bytes()) for path in Path(BUNDLE).glob("*/*.json"))
versions = {library["jitops"] for listing in listings for library in listing["libraries"]}
if len(versions) != 1:
    raise SystemExit(f"run `jitops export --all` into an empty folder {Path(BUNDLE).absolute()} first")
[version] = versions

# In a folder that lasts, the files of an earlier export would get into the wheel too.
with tempfile.TemporaryDirectory() as build:
    setup(
        version=version,
        install_requires=[f"jitops=={version}"],
        distclass=Binary,
        cmdclass={"bdist_wheel": AnyPython},
        options={"build": {"build_base": build}},
    )
