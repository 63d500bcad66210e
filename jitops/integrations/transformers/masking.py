"""The function for transformers' mask registry. It tells which of masks.py a call's pattern is.

transformers gives the pattern as a function of indices. Its other arguments say when that is a plain one.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from jitops.base import torch_private
from jitops.integrations.transformers.masks import Band, Mask, Packed, Padded, Pattern, Step

_flags_are_right: dict[str, bool] = {}


def describe(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    **options: Any,
) -> Mask | Tensor | None:
    """None if the layer's is_causal says it all, and an additive mask if nothing else can."""
    if isinstance(attention_mask, Mask):  # generate() made it, outside the compiled step
        return attention_mask
    arguments: Any = (batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask)
    device, window = options.get("device", "cpu"), options.get("local_size")
    is_causal = "allow_is_bidirectional_skip" not in options
    is_plain = (
        options.get("allow_is_causal_skip", True) if is_causal else options["allow_is_bidirectional_skip"]
    )
    is_known = not options.get("use_vmap")
    if window is not None and window == getattr(options.get("config"), "attention_chunk_size", None):
        is_known = is_known and kv_offset + kv_length <= window  # all is in the first chunk
        window = None
    sides = (
        (-1 if window is None else window - 1, 0) if is_causal else (-1 if window is None else window,) * 2
    )
    shape = (batch_size, 1, q_length, kv_length)
    # A static cache's offset is a tensor that its update changes, so this must be a copy.
    pattern = Pattern(shape, q_offset - kv_offset, *sides, options.get("dtype", torch.float32), device)
    keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if keys is not None and keys.shape[1] != kv_length:
        keys = keys[:, kv_offset : kv_offset + kv_length]

    if is_known and is_plain and keys is None and pattern.needs_no_mask():
        return None if _layers_say_is_causal(type(options.get("config")).__module__) else Band(pattern)
    if q_length == 1:
        if keys is None and mask_function is masking_utils.causal_mask_function:
            return Step.of_first_keys(pattern)
        if keys is None or not (is_known and is_plain and pattern.needs_no_mask()):
            unskipped = {**options, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            keys = masking_utils.sdpa_mask(*arguments, **unskipped)[:, 0, 0]  # type: ignore[index]
        return Step.of_keys(pattern, keys)
    found: Mask | None = None
    if is_known and is_plain:
        found = _plain(pattern, keys)
    # With no cache and no padding mask, transformers joins this name's function to one of the position ids.
    elif is_known and keys is None and pattern.is_square() and mask_function.__name__ == "and_mask":
        found = _packed(pattern, mask_function)
    if found is not None:
        return found
    return masking_utils.eager_mask(*arguments, **{**options, "allow_is_bidirectional_skip": False})


@torch_private.constant_when_compiled
def _layers_say_is_causal(config_module: str) -> bool:
    """Only a model that runs on SDPA or on flash attention needs that to be right."""
    if config_module not in _flags_are_right:
        name = config_module.replace(".configuration_", ".modeling_")
        members = vars(sys.modules[name]).values() if name in sys.modules else ()
        models: Any = [
            x
            for x in members
            if isinstance(x, type) and x.__module__ == name and hasattr(x, "_supports_sdpa")
        ]
        _flags_are_right[config_module] = bool(models) and all(
            model._supports_sdpa or model._supports_flash_attn for model in models
        )
    return _flags_are_right[config_module]


def _plain(pattern: Pattern, keys: Tensor | None) -> Mask | None:
    if pattern.left >= 0 and not pattern.is_causal and not pattern.is_square():
        return None
    if keys is None and isinstance(pattern.shift, (int, torch.SymInt)):
        return Band(pattern)
    # Padded closes the holes within a sequence, across which a window would then reach too far.
    if keys is not None and pattern.is_windowed() and not is_tracing(keys):
        runs = (keys[:, 1:] & ~keys[:, :-1]).sum(1) + keys[:, 0]
        if (runs > 1).any():
            return None
    return Padded(pattern, keys)


def _packed(pattern: Pattern, mask_function: Callable[..., Any]) -> Mask | None:
    batch, _, length, _ = pattern.shape
    entries = torch.arange(batch, device=pattern.device)[:, None]
    tokens, head = torch.arange(length, device=pattern.device)[None], entries.new_zeros(1, 1)
    follows = mask_function(entries, head, tokens[:, 1:], tokens[:, :-1]).expand(batch, -1)
    # As an image's tokens do in some models.
    looks_ahead = mask_function(entries, head, tokens[:, :-1], tokens[:, 1:]).any() & pattern.is_causal
    if not torch.compiler.is_compiling() and (is_tracing(follows) or looks_ahead):
        return None
    return Packed(pattern, torch.nn.functional.pad(~follows, (1, 0), value=True), looks_ahead)
