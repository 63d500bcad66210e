"""The sizes past which jitops refuses at once. Each is far above real use; docs/cache.md lists them."""

LIBRARIES_PER_COMMAND = 10_000
UNITS_PER_LIBRARY = 10_000  # sources and code objects
TEXT_BYTES = 128 << 20  # of a source or a header
OBJECT_BYTES = 1 << 30  # of a ready code object
HEADER_DEPTH = 198  # gcc's limit of 200, less the source and the line that includes it
# Not a refusal: a process is warned once when its calls have compiled more variants of one module.
QUIETLY_COMPILED_VARIANTS = 64


def check_library_count(count: int) -> None:
    if count > LIBRARIES_PER_COMMAND:
        raise ValueError(
            f"that would be {count:,} libraries, and one command builds at most {LIBRARIES_PER_COMMAND:,}: "
            "build fewer modules or archs at a time, or choose variants with .variant(...).build()"
        )


def too_large(path: str, limit: int) -> str:
    return f"{path} is larger than the limit of {limit >> 20:,} MiB"
