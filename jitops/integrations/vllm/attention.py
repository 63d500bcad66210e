"""The attention backend JITOPS: the cache write, then one paged call for the whole mixed batch."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention import backend as base
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from jitops.families.attention.paged.unified import unified_attention
from jitops.families.kv_cache.api import reshape_and_cache_flash
from jitops.pytorch.dtypes import fp8_dtype

NAME = "JITOPS"
_FP8 = ("fp8", "fp8_e4m3")
_logger = init_logger("vllm.jitops")  # vLLM shows only the loggers under its own


@dataclass
class Metadata:
    """vLLM's own buffers, which it refills in place, so a captured graph sees each step's lengths."""

    num_actual_tokens: int
    query_start_loc: Tensor
    max_query_len: int
    seq_lens: Tensor
    max_seq_len: int
    block_table: Tensor
    slot_mapping: Tensor


class Builder(base.AttentionMetadataBuilder[Metadata]):
    # A graph is tied to the longest query that it was captured with.
    _cudagraph_support: ClassVar[Any] = base.AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # which is abstract

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise NotImplementedError(f"the attention backend {NAME} is causal: choose another")
        return Metadata(
            batch.num_actual_tokens,
            batch.query_start_loc,
            batch.max_query_len,
            batch.seq_lens,
            batch.max_seq_len,
            batch.block_table_tensor,
            batch.slot_mapping,
        )


class Attention(base.AttentionImpl[Metadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = base.AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.logits_soft_cap = float(scale), float(logits_soft_cap or 0)
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.kv_cache_dtype, self.attn_type, self.sinks = kv_cache_dtype, attn_type, sinks
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name

    def _views(self, layer: Any, kv_cache: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """From [blocks, heads, page, K then V], K and V as [blocks, page, heads, d], and their scales."""
        scales = None, None
        if self.kv_cache_dtype in _FP8:
            kv_cache, scales = kv_cache.view(fp8_dtype(kv_cache.device)), (layer._k_scale, layer._v_scale)
        pages = kv_cache.transpose(1, 2)
        return pages[..., : self.head_size], pages[..., self.head_size :], *scales

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        keys, values, k_scale, v_scale = self._views(layer, kv_cache)
        stored_as = "auto" if k_scale is None else "fp8"
        reshape_and_cache_flash(key, value, keys, values, slot_mapping, stored_as, k_scale, v_scale)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError(f"the attention backend {NAME} does not quantise its output")
        if (batch := attn_metadata) is None:  # vLLM is measuring its memory, and has no cache yet
            return output.zero_()
        keys, values, k_scale, v_scale = self._views(layer, kv_cache)
        unified_attention(
            q=query[: batch.num_actual_tokens],
            k=keys,
            v=values,
            out=output[: batch.num_actual_tokens],
            cu_seqlens_q=batch.query_start_loc,
            max_seqlen_q=batch.max_query_len,
            seqused_k=batch.seq_lens,
            max_seqlen_k=batch.max_seq_len,
            softmax_scale=self.scale,
            causal=True,
            window_size=self.sliding_window,
            block_table=batch.block_table,
            softcap=self.logits_soft_cap,
            q_descale=None,
            k_descale=k_scale,
            v_descale=v_scale,
            alibi_slopes=self.alibi_slopes,
            sinks=self.sinks,
        )
        return output


class Backend(base.AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", *_FP8]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [base.MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 256 and head_size % 8 == 0

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


def register() -> None:
    """Makes this backend the default for each layer that it serves.

    vLLM has no hook for a default, and its CPU platform ignores a chosen backend, so this wraps the platform.
    """
    path = f"{__name__}.{Backend.__name__}"
    register_backend(NAME, path)
    ours, stock = AttentionBackendEnum[NAME], current_platform.get_attn_backend_cls

    def choose(selected_backend: Any, attn_selector_config: Any, **others: Any) -> Any:
        if selected_backend in (None, ours):
            reasons = Backend.validate_configuration(
                device_capability=current_platform.get_device_capability(), **attn_selector_config._asdict()
            )
            if not reasons:
                _logger.info_once("Using the %s attention backend.", NAME)
                return path
            if selected_backend is ours:
                raise ValueError(
                    f"the attention backend {NAME} cannot serve this model: {', '.join(reasons)}"
                )
            _logger.warning_once("jitops leaves some attention layers to vLLM: %s", ", ".join(reasons))
        return stock(selected_backend, attn_selector_config=attn_selector_config, **others)

    current_platform.get_attn_backend_cls = choose
