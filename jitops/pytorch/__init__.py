"""Exports as torch ops."""
