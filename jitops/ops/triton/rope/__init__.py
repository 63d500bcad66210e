"""RoPE under the import path that vLLM uses."""
