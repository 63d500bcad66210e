"""torch's private names are in one file, and the ops work without them."""

import re
from pathlib import Path

from jitops.base import paths, torch_private

WITHOUT_THEM = """
import torch, jitops
from jitops.base import torch_private
find = torch_private._find
torch_private._find = lambda path: None if path.startswith("_") or "._" in path else find(path)

x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
results = [f(x, weight, 1e-6) for f in (jitops.rms_norm, lambda x, w, e: torch.rms_norm(x, [8], w, e))]
torch.testing.assert_close(*results)
torch.testing.assert_close(*(torch.autograd.grad(y, (x, weight), x) for y in results))
out, total = torch.empty(3, 8), torch.empty(3, 8)
jitops.rmsnorm2d_fwd_with_add(out, x.detach(), x.detach(), total, weight.detach(), 1e-6)
assert torch.equal(total, 2 * x) and out._version
"""


def test_no_other_file_has_one():
    files = [*Path(paths.PACKAGE).rglob("*.py"), *Path(paths.CSRC).rglob("*.c")]
    pattern = r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]\w*|\._is_zerotensor|_current_level"
    found = {path.name for path in files if re.search(pattern, path.read_text())}
    assert found == {Path(torch_private.__file__).name}


def test_ops_run_and_differentiate_without_them(project, shared_cache):
    project.run(WITHOUT_THEM, env=shared_cache)
