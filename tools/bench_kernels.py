"""Kernel times of the shipped ops on this GPU, beside the peers that are installed."""

import argparse
import math
import pkgutil
from importlib import import_module

import cases
import torch
from kernel_timing import microseconds

GROUPS = {
    name: group
    for file in pkgutil.iter_modules(cases.__path__)
    for name, group in import_module(f"cases.{file.name}").GROUPS.items()
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"some of {', '.join(GROUPS)} (default: all)"
    )
    groups = parser.parse_args().groups or list(GROUPS)
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"no group is called {unknown.pop()}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in us")
    print(f"{'':42}{'jitops':>8}{'TB/s':>6}{'/ best':>8}  peers")
    for group in groups:
        for case in GROUPS[group]():
            peers = microseconds(case)
            ours = peers.pop("jitops")
            listed = ", ".join(f"{name} {time:.2f}" for name, time in peers.items())
            others = (time for name, time in peers.items() if not name.startswith("jitops"))
            ratio = ours / min(others, default=math.nan)
            print(
                f"{case.name:42}{ours:8.2f}{case.bytes / ours / 1e6:6.2f}{ratio:8.2f}  {listed}", flush=True
            )


if __name__ == "__main__":
    main()
