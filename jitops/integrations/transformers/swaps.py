"""Putting jitops' norm, RoPE and gated activation into the layers whose code is that of a known model.

A layer gets a subclass of its own class, so other models in the process, and its weights, stay as they are.
"""

import builtins
import dis
import inspect
import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.activations import GELUActivation, GELUTanh, SiLUActivation
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama as llama
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from jitops.families.activation.api import gated_activation
from jitops.families.arguments import FLOATS
from jitops.families.rmsnorm.api import rms_norm
from jitops.families.rope.api import rope_cached_2c_fwd

Forward = Callable[..., Any]

_ROTATION = "apply_rotary_pos_emb"
_ACTIVATIONS = {nn.SiLU: "silu", SiLUActivation: "silu", GELUActivation: "gelu", GELUTanh: "gelu_tanh"}


def swap(layer: nn.Module) -> None:
    # A forward of the layer's own, as accelerate gives it, would hide the subclass's.
    if "forward" not in vars(layer) and not hasattr(layer, "jitops_swap"):
        stock: Any = type(layer)
        layer.__class__ = _swapped(stock, _ACTIVATIONS.get(type(getattr(layer, "act_fn", None))))


def swaps_in(model: nn.Module) -> dict[str, dict[str, int]]:
    """For "norm", "RoPE" and "activation", how many layers of each class use jitops for it."""
    found: dict[str, Counter[str]] = {}
    for layer in model.modules():
        if what := getattr(type(layer), "jitops_swap", None):
            found.setdefault(what, Counter())[type(layer).__name__] += 1
    return {what: dict(counts) for what, counts in found.items()}


@cache
def _swapped(stock: Any, activation: str | None) -> Any:
    """The class itself if its formula is none of those known."""
    for what, forward in (
        ("norm", _norm(stock)),
        ("RoPE", _rotating(stock)),
        ("activation", _gated(stock, activation)),
    ):
        if forward is not None:
            members = {
                "forward": forward,
                "jitops_swap": what,
                "__module__": __name__,
                "__reduce_ex__": lambda self, _: (_new, (stock, activation), self.__getstate__()),
            }
            # transformers finds some layers by the name of their class.
            return type(stock.__name__, (stock,), members)
    return stock


def _new(stock: type, activation: str | None) -> Any:
    return object.__new__(_swapped(stock, activation))


def _is_same(function: Any, known: Any) -> bool:
    """Whether they have the same instructions, and the known one is still transformers' own."""
    if not all(isinstance(f, FunctionType) and not hasattr(f, "__wrapped__") for f in (function, known)):
        return False
    return known.__module__.startswith("transformers.models.") and _formula(function) == _formula(known)


def _formula(function: FunctionType) -> list[Any]:
    keywords = [value for value in function.__code__.co_consts if isinstance(value, tuple)]
    return [function.__defaults__, keywords, *((i.opname, i.argval) for i in dis.get_instructions(function))]


def _suits(tensor: Tensor, other: Tensor) -> bool:
    return tensor.dtype == other.dtype and tensor.dtype in FLOATS and (tensor.is_cuda or tensor.is_cpu)


# Under torch.compile the norms and the activation keep their own code, which it fuses with their neighbours.
def _norm(stock: Any) -> Forward | None:
    own = stock.forward
    is_gemmas = _is_same(own, GemmaRMSNorm.forward) and _is_same(
        getattr(stock, "_norm", None), GemmaRMSNorm._norm
    )
    rounds_twice = int(_is_same(own, llama.LlamaRMSNorm.forward))

    def forward(self: Any, hidden_states: Tensor) -> Any:
        weight = self.weight
        if is_compiling() or not _suits(hidden_states, weight) or weight.shape != hidden_states.shape[-1:]:
            return own(self, hidden_states)
        if is_gemmas:
            return rms_norm(hidden_states, 1 + weight.float(), self.eps)
        return rms_norm(hidden_states, weight, self.variance_epsilon, rounds_twice)

    return forward if is_gemmas or rounds_twice or _is_same(own, Olmo2RMSNorm.forward) else None


def _gated(stock: Any, activation: str | None) -> Forward | None:
    if activation is None or not _is_same(stock.forward, llama.LlamaMLP.forward):
        return None

    def forward(self: Any, x: Tensor) -> Any:
        gate, up = self.gate_proj(x), self.up_proj(x)
        if is_compiling() or not _suits(gate, up):
            return self.down_proj(self.act_fn(gate) * up)
        return self.down_proj(gated_activation(gate, up, activation))

    return forward


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    """Llama's, of [B, H, S, D] by tables of [B or 1, S, D]."""
    is_usual = (
        unsqueeze_dim == 1 and q.ndim == 4 and cos.ndim == 3 and q.shape[2:] == k.shape[2:] == cos.shape[1:]
    )
    if not (is_usual and _suits(q, k) and _suits(cos, sin)) or cos.requires_grad or sin.requires_grad:
        return llama.apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim)
    batch, _, length, width = q.shape
    if cos.shape[0] != batch:
        cos, sin = cos.expand(batch, -1, -1), sin.expand(batch, -1, -1)
    cos, sin = cos.flatten(0, 1), sin.flatten(0, 1)
    # Each token is a step of RoPE's [s, b, h, d], so that neither the results nor the gradients need a copy.
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    if length == 1:
        q, k = rope_cached_2c_fwd(q, k, cos, sin, 0, False, False)
    else:
        steps = [x.reshape(batch * length, 1, x.shape[2], width) for x in (q, k)]
        new_q, new_k = rope_cached_2c_fwd(steps[0], steps[1], cos, sin, 0, False, False)
        q, k = new_q.view(q.shape), new_k.view(k.shape)
    return q.transpose(1, 2), k.transpose(1, 2)


def _rotating(stock: Any) -> Forward | None:
    """The class's own forward, for which the name of its rotation means ours."""
    return _with_our_rotation(stock.forward) if isinstance(stock.forward, FunctionType) else None


def _with_our_rotation(function: Any) -> Forward | None:
    names, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        ours = _with_our_rotation(inner)
        if ours is None or CellType(inner) not in (closure or ()):
            return None
        closure = tuple(CellType(ours) if cell.cell_contents is inner else cell for cell in closure)
    elif _ROTATION in function.__code__.co_names and _rotates_as_llama(names.get(_ROTATION)):
        names = vars(_module_with_our_rotation(names["__name__"]))
    else:
        return None
    copy = FunctionType(function.__code__.replace(), names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update({**vars(function), "__wrapped__": ours} if inner else vars(function))
    return copy


def _rotates_as_llama(rotation: Any) -> bool:
    own, known = _undecorated(rotation), _undecorated(llama.apply_rotary_pos_emb)
    return _is_same(own, known) and _is_same(own.__globals__.get("rotate_half"), llama.rotate_half)


def _undecorated(rotation: Any) -> Any:
    """Where the `kernels` package is installed, it makes the function a layer."""
    if isinstance(rotation, nn.Module) and hasattr(rotation, "kernel_layer_name"):
        return inspect.getclosurevars(type(rotation).forward).nonlocals.get("func")
    return rotation


@cache
def _module_with_our_rotation(stock_name: str) -> ModuleType:
    """A real module, since torch.compile finds a function's globals by their module's name."""
    name = f"{__name__}_of_{stock_name.replace('.', '_')}"
    module = sys.modules[name] = ModuleType(name)
    names = {key: value for key, value in vars(sys.modules[stock_name]).items() if not key.startswith("__")}
    vars(module).update(names, __builtins__=vars(builtins), **{_ROTATION: _rotate})
    return module
