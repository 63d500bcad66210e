"""An export's signature, in the letters of abi.h: its result's kind, then each parameter's."""

_OR_NONE = 0x80
_OPTIONAL_TENSORS = {"t": "o", "T": "O"}
_NAMES = {
    "v": "void",
    "b": "bool",
    "i": "int",
    "f": "float",
    "s": "string_view",
    "d": "DType",
    "t": "Tensor",
    "T": "MutTensor",
    "h": "HostTensor",
    "H": "MutHostTensor",
    "I": "List<int>",
    "F": "List<float>",
    "l": "List<Tensor>",
    "L": "List<MutTensor>",
}


def or_none(letter: str) -> str:
    """The letter of the same kind made optional."""
    return _OPTIONAL_TENSORS.get(letter) or chr(ord(letter) | _OR_NONE)


_OPTIONAL_NAMES = {or_none(letter): f"Optional<{name}>" for letter, name in _NAMES.items()}
# What a stub may say in place of each: a host tensor is a tensor too.
_LOOSER = {"h": "t", "H": "T", or_none("h"): "o", or_none("H"): "O"}


def agree(native: str, stub: str) -> bool:
    results_agree = native[0].lower() == stub[0]
    return (
        results_agree
        and len(native) == len(stub)
        and all(
            asked in (given, _LOOSER.get(given)) for given, asked in zip(native[1:], stub[1:], strict=True)
        )
    )


def spell(signature: str) -> str:
    result, *parameters = (_NAMES.get(letter) or _OPTIONAL_NAMES[letter] for letter in signature)
    return f"{result}({', '.join(parameters)})"
