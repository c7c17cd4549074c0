"""Fill the kernel cache for a model, with or without the card that will run it."""

from argparse import ArgumentParser, Namespace

from vdcores import _core
from vdcores.cli.flags import add_engine_flags, model_options
from vdcores.hub import resolve_config
from vdcores.kernels import compile_progress
from vdcores.options import speculation_as_text

# The engine's other options change no kernel.
_DECIDING = (
    "device",
    "quantization",
    "kv_cache_dtype",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_lora",
    "schedule",
    "deterministic",
)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--machine", metavar="NAME", help="a card such as rtx-4090 (default: the one here)")
    add_engine_flags(parser)


def run(flags: Namespace) -> int:
    given = model_options(flags)
    options = {name: given[name] for name in _DECIDING if name in given}
    options.setdefault("enable_lora", bool(given["adapters"]))
    options["speculative_config"] = speculation_as_text(given.get("speculative_config"), flags.download_dir)
    model = str(resolve_config(flags.model, flags.revision, flags.download_dir))
    with compile_progress() as on_compile:
        kernels = _core.fill_kernel_cache(model, flags.machine, on_compile=on_compile, **options)
    print("registers  spills  stack  handlers")
    for kernel in kernels:
        handlers = " ".join(kernel.handlers) + (" (wgmma is serialized)" if kernel.serializes_wgmma else "")
        print(f"{kernel.registers:9}  {kernel.spill_bytes:6}  {kernel.stack_bytes:5}  {handlers}")
    return 0
