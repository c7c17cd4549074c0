"""Counts what a model family or an operator takes, and fails if one is over its limit.

Every line of a formatted file counts, blank ones and comments too; `make lint` checks the formatting.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text().splitlines()
    for folder in ("src", "examples")
    for path in sorted((ROOT / folder).rglob("*"))
    if path.suffix in (".h", ".cpp", ".cu", ".py", ".txt")
}
FAMILIES = ("llama", "qwen3", "qwen2", "mistral")
LARGER_FAMILIES = ("gemma3", "gemma4", "gpt_oss", "mixtral", "phi3", "qwen3_5", "qwen3_moe")


def mentions(pattern: str, files: tuple[str, ...]) -> dict[str, int]:
    counts = {file: sum(bool(re.search(pattern, line)) for line in SOURCES[file]) for file in files}
    return {file: count for file, count in counts.items() if count}


def whole(file: str) -> dict[str, int]:
    return {file: len(SOURCES[file])}


def family_lines(family: str) -> dict[str, int]:
    """Its file, and each line of code elsewhere that names it. The benchmark's shapes are data."""
    own = f"src/models/families/{family}.cpp"
    others = tuple(
        name for name in SOURCES if name.startswith("src/") and name not in (own, "src/models/shapes.cpp")
    )
    return whole(own) | mentions(rf"^(?!\s*//).*\b{family}\b", others)


def report(what: str, counts: dict[str, int], limit: int) -> bool:
    total = sum(counts.values())
    parts = ", ".join(f"{name} {count}" for name, count in counts.items())
    print(f"{what}: {total} lines of at most {limit} ({parts})")
    return total <= limit


def is_in_one_place(handler: str, file: str) -> bool:
    """Whether the library names the handler only in its own file and on one line of the registry."""
    others = tuple(
        name for name in SOURCES if name.startswith("src/") and name not in (file, "src/graph/ir.h")
    )
    elsewhere = mentions(rf"^(?!\s*//).*(?<!ir::)\b{handler}\b", others)
    print(f"{handler}: {file} {len(SOURCES[file])}, and elsewhere {elsewhere}")
    return elsewhere == {"src/ops/registry.h": 1}


def main() -> int:
    plugin = mentions("vdcores_add_plugin", ("examples/own_operator/CMakeLists.txt",))
    results = [report(family, family_lines(family), 59) for family in FAMILIES]
    results += [report(name, whole(f"src/models/families/{name}.cpp"), 119) for name in LARGER_FAMILIES]
    results += [
        report("llama in Python", whole("examples/llama.py"), 59),
        report("olmo2 in Python", whole("examples/olmo2.py"), 59),
        report("granite in C++", whole("examples/own_family/granite.cpp"), 59),
        report("own operator", whole("examples/own_operator/my_norm.h") | plugin, 60),
        is_in_one_place("Softmax", "src/ops/softmax.h"),
        is_in_one_place("LayerNorm", "src/ops/layer_norm.h"),
        is_in_one_place("RmsNorm", "src/ops/rms_norm.h"),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
