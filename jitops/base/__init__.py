"""Archs, settings, paths and errors. It imports nothing else of jitops."""
