"""A family is found by listing its folder: adding one edits no file."""

import shutil

from jitops.base import paths

FILES = {
    "csrc/ops/twice/twice.cpp": """
#include <jitops/op.h>
void twice(jitops::MutTensor out, jitops::Tensor x) {
  for (int64_t i = 0; i < x.numel(); ++i) out.data<float>()[i] = 2 * x.data<float>()[i];
}
JITOPS_EXPORT(twice);
""",
    "families/twice/__init__.py": "PUBLIC = {'api': ('twice',)}",
    "families/twice/modules.py": """
import jitops
from jitops.base.paths import CSRC
kernels = jitops.Module("twice", [f"{CSRC}/ops/twice/twice.cpp"])
""",
    "families/twice/api.py": """
import torch, jitops
from jitops.families.twice.modules import kernels
@jitops.op(kernels)
def twice(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x)
""",
    "families/twice/reference.py": "def twice(x): return x + x",
    "families/twice/samples.py": """
import torch
from jitops.families.sampling import Sample
SAMPLES = [Sample("twice", torch.float32, lambda op, random: [op(random.normal(5))])]
""",
}


def test_a_new_family_is_built_checked_and_called(project):
    # The project's processes import this copy.
    shutil.copytree(paths.PACKAGE, project.root / "jitops")
    shutil.copytree(paths.CSRC, project.root / "jitops/csrc", dirs_exist_ok=True)
    for name, text in FILES.items():
        project.write(f"jitops/{name}", text)
    assert "1 built" in project.cli("build", "twice", "--arch", "cpu").stdout
    assert project.cli("check", "twice", "--device", "cpu").stdout.endswith("1 passed, 0 failed\n")
    code = "import jitops, torch; assert 'twice' in dir(jitops); print(int(jitops.twice(torch.ones(1))))"
    assert project.run(code).outcome == (2, "hit")
