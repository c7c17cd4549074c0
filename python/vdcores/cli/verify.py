"""Check the GPU's logits against the CPU's on your checkpoint.

Both read the same tokens. The error is the length of the difference between their logits over the
length of the CPU's, each less its mean. Rounding alone parts two correct bf16 implementations by 2
to 3% on a deep model, while a wrong weight, position or page gives tens of percent. So a case
passes with at most 6% over all positions, at most 20% at any one, and no NaN or infinity.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from vdcores._core import Engine, InputError
from vdcores.hub import resolve_model
from vdcores.model import load_engine, notice
from vdcores.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_MAX_ERROR, _MAX_POSITION_ERROR = 0.06, 0.20
_LENGTH = 96
_TEXT = (
    "A river rises in the hills and gathers many streams on its way to the sea. Towns grew where "
    "it could be crossed, and mills where it ran fast. In 1850 a railway came up the valley, and "
    "within 20 years the barges were gone. Today people walk the old towpath, count the herons, "
    "and ask: how deep is the water under the bridge? About three metres in spring, and less than "
    "one at the end of a dry summer. The ferry still runs on Sundays, if the wind allows it."
)
# name: (sequences, rows of each in a step)
_CASES = {
    "1 row a step": (1, 1),
    "8 rows of one sequence": (1, 8),
    "1 row of 8 sequences": (8, 1),
    "a whole prompt": (1, _LENGTH),
}


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda", metavar="D", help="cuda or cuda:N")
    parser.add_argument("--schedule", default="", metavar="S", help="the GPU's schedule options")


def run(flags: Namespace) -> int:
    if flags.device == "cpu":
        raise InputError("verify compares a GPU with the CPU, so --device must be cuda or cuda:N")
    folder = resolve_model(flags.model)
    device = "cuda" if flags.device == "auto" else flags.device
    sizes = {"max_num_seqs": 8, "max_model_len": _LENGTH + 1, "kv_cache_tokens": 4096}
    options = sizes | {"speculative_config": '{"method": "none"}'}  # no step here has drafts
    gpu = load_engine(folder, device=device, schedule=flags.schedule, poison_buffers=True, **options)
    notice(f"Comparing {gpu.info.device} with the CPU")
    return 0 if compare(folder, gpu, load_engine(folder, device="cpu", **options)) else 1


def compare(folder: Path, tested: Engine, reference: Engine) -> bool:
    """Prints a line for each case, and says whether all passed."""
    import numpy as np

    if (path := folder / "tokenizer.json").exists():
        tokens = Tokenizer(path).encode(_TEXT)[:_LENGTH]
    else:
        tokens = np.random.default_rng(0).integers(tested.info.vocab_size, size=_LENGTH).tolist()
    sequences = [tokens] + [tokens[:1] + tokens[8 * i : 9 * i + 8] for i in range(1, 8)]
    expected = reference.logits(sequences, _LENGTH)
    passed = True
    print(f"{'case':24}{'error':>8}{'worst':>8}  same top token")
    for name, (count, rows) in _CASES.items():
        got = np.concatenate(tested.logits(sequences[:count], rows))
        want = np.concatenate(expected[:count])
        error, worst = _errors(got, want)
        agreed = error <= _MAX_ERROR and worst <= _MAX_POSITION_ERROR  # false for NaN
        same_top = np.mean(got.argmax(1) == want.argmax(1))
        print(f"{name:24}{error:8.2%}{worst:8.2%}{same_top:16.0%}  {'ok' if agreed else 'FAILED'}")
        passed &= agreed
    print(
        f"{'Passed' if passed else 'Failed'}: the limits are {_MAX_ERROR:.0%} over all positions "
        f"and {_MAX_POSITION_ERROR:.0%} at the worst. Rounding alone can give 2 to 3%."
    )
    return passed


def _errors(got: "NDArray[np.float32]", want: "NDArray[np.float32]") -> tuple[float, float]:
    """The relative error over all positions, and at the worst one."""
    difference, size = (got - want).var(axis=1), want.var(axis=1)
    return float(difference.sum() / size.sum()) ** 0.5, float((difference / size).max()) ** 0.5
