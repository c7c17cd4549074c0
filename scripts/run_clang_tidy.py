"""Runs clang-tidy on every C++ file of the project that a build compiles."""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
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


def members(source: Path) -> list[Path]:
    """The files that one command compiles, which in a unity build are several."""
    if source.parent.name != "Unity":
        return [source.resolve()]
    return [Path(name).resolve() for name in re.findall(r'^#include "(.*)"', source.read_text(), re.M)]


def tidy(source: Path, flags: list[str]) -> subprocess.CompletedProcess[str]:
    rules = ROOT / ".clang-tidy"
    arguments = [str(CLANG_TIDY), "--quiet", f"--config-file={rules}", str(source), "--", *flags]
    return subprocess.run(arguments, capture_output=True, text=True)


def are_clean_together(sources: list[Path], flags: list[str]) -> bool:
    """Parses their headers once. The files are pasted, since some checks pass over what is included."""
    with tempfile.NamedTemporaryFile(suffix=".cpp") as pasted:
        for source in sources:
            # A macro starts the search for repeated includes anew.
            pasted.write(b"#define VDCORES_NEXT_FILE\n" + source.read_bytes())
        pasted.flush()
        folders = sorted({f"-iquote{source.parent}" for source in sources})
        return tidy(Path(pasted.name), flags + folders).returncode == 0


def count_clean(sources: list[Path], flags: list[str]) -> int:
    if len(sources) > 1 and are_clean_together(sources, flags):
        return len(sources)
    faults = [result for source in sources if (result := tidy(source, flags)).returncode != 0]
    for result in faults:
        print(result.stdout or result.stderr, flush=True)
    return len(sources) - len(faults)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT / folder for folder in FOLDERS])
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()

    def is_wanted(source: Path) -> bool:
        return any(source.is_relative_to(path.resolve()) for path in args.paths)

    commands = json.loads((args.build / "compile_commands.json").read_text())
    batches = [list(filter(is_wanted, members(Path(entry["file"])))) for entry in commands]
    with ThreadPoolExecutor(args.jobs) as pool:
        clean = sum(pool.map(count_clean, batches, (clang_flags(entry["command"]) for entry in commands)))
    total = sum(map(len, batches))
    print(f"clang-tidy: {clean} of {total} files are clean")
    return 0 if 0 < clean == total else 1


if __name__ == "__main__":
    sys.exit(main())
