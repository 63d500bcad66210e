"""A project whose headers are reached in each possible way, for the tests of bundles."""

import copy
import shutil

from jitops.build import bundle_folder

SOURCE = """\
#include <jitops/op.h>
#include "answer.h"
#include "sub/tens.h"
#include <hundreds.h>
int answer() { return K * 1000 + HUNDREDS + TENS + ANSWER; }
JITOPS_EXPORT(answer);
"""
ANSWERS = [1111, 2111]
CALL_BOTH = "from ops import kernels; print([kernels.variant(K=k).answer() for k in (1, 2)])"


def write_sources(project):
    project.write("op.cpp", SOURCE)
    project.write("include/sub/tens.h", "#define TENS 10\n")
    project.write("third/hundreds.h", "#define HUNDREDS 100\n")
    project.write("notes.bin", b"\0\n")
    declare(project)
    return project


def declare(project, third="{here}/third"):
    project.declare(
        f'include_dirs=[here / "include"], flags=["-O1", f"-I{third}"], depends=[here / "notes.bin"], '
        'defines={"ROUTE": \'"/api/v1"\'}, variants={"K": [1, 2]}, prebuilt=here / "lib"'
    )


def copy_of(project, root, cache):
    moved = copy.copy(project)
    moved.root, moved.cache = shutil.copytree(project.root, root), cache
    return moved


def contents(project, folder="lib"):
    return bundle_folder.contents(str(project.root / folder), [])


def library_of(project, k):
    [name] = [each.name for each in contents(project) if each.variant == (("K", str(k)),)]
    return project.root / "lib" / name
