"""Attention on AITER's assembly, which a user embeds with `jitops build --aiter-asm`. Imports no torch."""
