"""Runs clang-tidy on every C++ file of the project that a build compiles."""

import argparse
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("bench", "examples", "python", "src", "tests")
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")


def clang_flags(command: str) -> list[str]:
    """Keeps the compiler command's includes and macros; its other flags may be GCC's own."""
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Wno-missing-field-initializers"]
    words = shlex.split(command)
    for previous, word in zip(["", *words], words, strict=False):
        if word.startswith(("-I", "-D", "-isystem")) or previous == "-isystem":
            flags.append(word.replace("-isystem=", "-isystem"))
    return flags


def check(source: Path, command: str) -> bool:
    arguments = [str(CLANG_TIDY), "--quiet", str(source), "--", *clang_flags(command)]
    result = subprocess.run(arguments, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT / folder for folder in FOLDERS])
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    commands = {
        source: entry["command"]
        for entry in json.loads((args.build / "compile_commands.json").read_text())
        for source in [Path(entry["file"]).resolve()]
        if any(source.is_relative_to(path.resolve()) for path in args.paths)
    }
    with ThreadPoolExecutor(args.jobs) as pool:
        clean = sum(pool.map(check, commands.keys(), commands.values()))
    print(f"clang-tidy: {clean} of {len(commands)} files are clean")
    return 0 if commands and clean == len(commands) else 1


if __name__ == "__main__":
    sys.exit(main())
