import fnmatch
import re
import sys
from importlib import import_module

import pytest

import jitops
from jitops import families
from jitops.cli import registry

from support import REPOSITORY, write_guide


def test_the_guide_works_from_an_empty_folder(project):
    write_guide(project, REPOSITORY / "docs/writing-ops.md")
    without_torch = "import sys; sys.modules['torch'] = None; import try_export"
    assert project.run(without_torch).compiled
    project.run(command=[sys.executable, "try_op.py"])
    project.run(command=[sys.executable, "try_gemm.py"])
    assert (
        "3 up to date" in [project.cli("build", "cube_kernels.py", "--arch=cpu") for _ in range(2)][1].stdout
    )


def test_the_two_file_form_works(project):
    write_guide(project, REPOSITORY / "docs/nvrtc.md")
    project.run(
        "import torch, scale_op; x = torch.ones(999); scale_op.kernels.scale(x, 2.0); assert x.sum() == 1998"
    )


def test_the_readmes_examples_work_as_pasted(project):
    readme = (REPOSITORY / "README.md").read_text()
    project.write("scale.cu", *re.findall(r"```cpp\n(.*?)```", readme, re.DOTALL))
    code = "".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
    project.run(code + "assert y.shape == (4096, 8192) and x.tolist() == [2] * 1000")


@pytest.mark.slow
def test_the_first_cxx_program_works_as_pasted(project):
    page = (REPOSITORY / "docs/cxx-library.md").read_text()
    section = page.partition("## A first program")[2].partition("\n## ")[0]
    project.cli("new", "gain")
    project.write("gain/main.cpp", *re.findall(r"```cpp\n(.*?)```", section, re.DOTALL))
    commands = "".join(re.findall(r"```bash\n(.*?)```", section, re.DOTALL))
    script = f'jitops() {{ "$0" -m jitops "$@"; }}\ncd gain\n{commands}'
    assert project.run(command=["bash", "-ec", script, sys.executable]).stdout.endswith("2 4 6\n")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]:
        prose = re.sub(r"`[^`\n]+`", "", page.read_text())
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_shipped_modules_are_documented():
    text = "".join(page.read_text() for page in REPOSITORY.glob("docs/*.md"))
    assert all(f"`{declaration.name}`" in text for declaration in registry.shipped())


def test_each_familys_public_names_are_at_the_top_level():
    for family in families.names():
        for file, names in import_module(f"jitops.families.{family}").PUBLIC.items():
            assert sorted(names) == sorted(families.part(family, file).__all__)
            assert all(getattr(jitops, name) is getattr(families.part(family, file), name) for name in names)


def test_the_names_promised_to_aiters_users_exist():
    page = (REPOSITORY / "docs/from-aiter.md").read_text().partition("## Ops")[2].partition("## Building")[0]
    rows = re.findall(r"^\| (?:The top level|`([\w.]+)`) \| (.*?) \|", page, re.MULTILINE)
    assert rows
    for path, names in rows:
        module = import_module(f"jitops.{path}".rstrip("."))
        assert all(hasattr(module, name) for name in re.findall(r"`(\w+)`", names)), names


def test_the_names_that_aiters_users_are_told_are_missing_are():
    table = (
        (REPOSITORY / "docs/from-aiter.md")
        .read_text()
        .partition("## What is missing")[2]
        .partition("|---")[2]
    )
    patterns = re.findall(r"`([\w.*]+)`", table)
    assert patterns and not [name for pattern in patterns for name in fnmatch.filter(dir(jitops), pattern)]
    for module in (name for name in patterns if "." in name):
        assert not (REPOSITORY / "jitops" / f"{module.replace('.', '/')}.py").exists()
