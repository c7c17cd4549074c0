"""Builds operators of one's own without CMake. See docs/guide.md."""

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from vdcores import _core
from vdcores._core import InputError
from vdcores.files import read_text


def build_plugin(output: str | Path, headers: Sequence[str | Path], operators: Sequence[str]) -> str:
    """Compiles the `operators` that `headers` define with CXX, or else c++, and returns `output`."""
    includes = sources = ""
    for header in headers:
        name, path = (json.dumps(str(one), ensure_ascii=False) for one in (header, Path(header).absolute()))
        includes += f"#include {path}\n"
        sources += f'{{{name}, R"vdcores(#line 1 {path}\n{read_text(Path(header))})vdcores"}},\n'
    source = f"""{includes}#include "plugin/entry.h"
        extern "C" const vdcores::Plugin* vdcores_plugin() {{
          static const vdcores::Plugin plugin =
              vdcores::make_plugin<{", ".join(operators)}>({{{sources}}}, {{}});
          return &plugin;
        }}"""

    core = Path(_core.__file__)
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-O3", "-fPIC", "-shared"]
    command += [f"-I{core.parent / folder}" for folder in _core.INCLUDE_FOLDERS.split(":")]
    command += ["-DFMT_HEADER_ONLY", "-xc++", "-", "-xnone", str(core), "-o", str(Path(output).absolute())]
    try:
        compiled = subprocess.run(command, input=source, capture_output=True, encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"a plugin needs a C++20 compiler, and {command[0]} cannot be run: {error}"
        ) from None
    if compiled.returncode != 0:
        raise InputError(f"the plugin does not compile:\n{compiled.stderr}")
    return str(output)
