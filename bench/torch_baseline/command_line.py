"""What the baselines' commands share with their callers. It needs no torch."""

SOME_VARIANT_FAILED = 3  # an exit status
VLLM_FORMATS = ["bf16", "fp8", "int4"]


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
