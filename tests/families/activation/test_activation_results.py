"""A caller in C++ allocates the functional ops' results itself."""

import pytest
import torch

from jitops.families.activation.modules import kernels


@pytest.mark.parametrize("has_up", [False, True])
def test_a_result_of_another_shape_or_an_expanded_one_is_refused(device, has_up):
    exports = kernels.variant(DTYPE="bfloat16", RESULT="bfloat16")
    gate = torch.randn(5, 32, device=device).bfloat16()
    up, grad = (gate, gate) if has_up else (None, gate[:, :16])

    def wrong(like):
        return [like[:4].clone(), like[:, :8].clone(), like[None].clone(), like[:1].clone().expand_as(like)]

    for out in wrong(grad):
        with pytest.raises(ValueError, match="the result"):
            exports.gated(out, gate, up, 1, 0.0)
    for result in wrong(gate):
        with pytest.raises(ValueError, match="gate's gradient"):
            exports.gated_backward(result, gate.clone(), grad, gate, up, 1, 0.0)
        if has_up:
            with pytest.raises(ValueError, match="up's gradient"):
                exports.gated_backward(gate.clone(), result, grad, gate, up, 1, 0.0)
