"""The import paths under which AITER keeps its Triton kernels. Nothing here uses Triton."""
