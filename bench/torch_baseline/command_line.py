"""What the baseline's command shares with its callers. It needs no torch."""

SOME_VARIANT_FAILED = 3  # an exit status


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
