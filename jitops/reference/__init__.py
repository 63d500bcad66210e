"""The shipped ops in plain torch, for `jitops check` and JITOPS_FALLBACK."""
