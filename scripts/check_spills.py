"""Fails if the library's sm_90a code has a spill or a stack frame, by ptxas's reports from the build.

Shared memory takes most of L1, so either one is a trip to L2 on the critical path.
"""

import argparse
import json
import re
import sys
from pathlib import Path

ARCHITECTURE = "sm_90a"
KERNEL = re.compile(r"Compiling entry function '(\S+)' for '(\w+)'")
USAGE = re.compile(
    r"Function properties for (\S+)\s+"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)


def local_memory(report: str) -> dict[str, list[int]]:
    """Bytes of stack, spill stores and spill loads, for each function compiled for ARCHITECTURE."""
    # ptxas runs once for each architecture, and opens each run with the size of its global memory.
    runs = [run for run in report.split("bytes gmem") if ARCHITECTURE in dict(KERNEL.findall(run)).values()]
    return {name: [int(size) for size in sizes] for run in runs for name, *sizes in USAGE.findall(run)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a finished build folder")
    build = parser.parse_args().build

    commands = "\n".join(
        entry["command"] for entry in json.loads((build / "compile_commands.json").read_text())
    )
    objects = re.findall(r"-o (CMakeFiles/vdcores\.dir/\S+\.cu\.o)", commands)
    if not objects or f"code={ARCHITECTURE}" not in commands:
        print(f"spills: skipped, because this build has no {ARCHITECTURE} code")
        return 0

    functions = {}
    for name in objects:
        functions.update(local_memory((build / f"{name}.ptxas").read_text()))
    faulty = {name: sizes for name, sizes in functions.items() if any(sizes)}
    for name, (stack, stores, loads) in faulty.items():
        print(f"{name}: {stack} bytes of stack, {stores} of spill stores, {loads} of spill loads")
    print(f"spills: {len(faulty)} of {len(functions)} {ARCHITECTURE} functions use local memory")
    return 0 if functions and not faulty else 1


if __name__ == "__main__":
    sys.exit(main())
