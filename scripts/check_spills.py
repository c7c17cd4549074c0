"""Fails if the library's sm_90a code has a spill, a stack frame or serialized wgmma, by ptxas's reports.

Shared memory takes most of L1, so local memory is a trip to L2 on the critical path. And where ptxas cannot
prove that a wgmma's registers are left alone, it waits for each one, and says so only in passing.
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

    reports = {name: (build / f"{name}.ptxas").read_text() for name in objects}
    serialized = [name for name, report in reports.items() if "instructions are serialized" in report]
    for name in serialized:
        print(f"{name}: wgmma is serialized")
    functions = {name: sizes for report in reports.values() for name, sizes in local_memory(report).items()}
    faulty = {name: sizes for name, sizes in functions.items() if any(sizes)}
    for name, (stack, stores, loads) in faulty.items():
        print(f"{name}: {stack} bytes of stack, {stores} of spill stores, {loads} of spill loads")
    print(f"spills: {len(faulty)} of {len(functions)} {ARCHITECTURE} functions use local memory")
    return 0 if functions and not faulty and not serialized else 1


if __name__ == "__main__":
    sys.exit(main())
