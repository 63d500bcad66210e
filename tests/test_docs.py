import re
import sys
from importlib import import_module

from jitops import ops

from support import REPOSITORY


def test_the_guide_works_from_an_empty_folder(project):
    guide = (REPOSITORY / "docs/writing-ops.md").read_text()
    for content, name in re.findall(r"```\w+\n((?://|#) (\S+)\n.*?)```", guide, re.DOTALL):
        project.write(name, content)
    without_torch = "import sys; sys.modules['torch'] = None; import try_export"
    assert project.run(without_torch).compiled
    project.run(command=[sys.executable, "try_op.py"])
    assert (
        "3 up to date" in [project.cli("build", "cube_kernels.py", "--arch=cpu") for _ in range(2)][1].stdout
    )


def test_links_lead_somewhere():
    for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]:
        for target in re.findall(r"\]\((\w[\w./-]*)", page.read_text()):
            assert target == "https" or (page.parent / target).exists(), f"{page.name} links to {target}"


def test_each_familys_public_names_are_at_the_top_level():
    for family, names in ops.FAMILIES.items():
        assert sorted(names) == sorted(getattr(ops, family).__all__)


def test_the_names_promised_to_aiters_users_exist():
    page = (REPOSITORY / "docs/from-aiter.md").read_text().partition("## Ops")[2].partition("## Building")[0]
    rows = re.findall(r"^\| (?:The top level|`([\w.]+)`) \| (.*?) \|", page, re.MULTILINE)
    assert rows
    for path, names in rows:
        module = import_module(f"jitops.{path}".rstrip("."))
        assert all(hasattr(module, name) for name in re.findall(r"`(\w+)`", names)), names
