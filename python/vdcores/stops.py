"""Finds stop strings and other markers in text that arrives in pieces."""

from collections.abc import Mapping, Sequence

_STAND_INS = range(0xD800, 0xE000)  # halves of surrogate pairs, which no decoded text holds
_DROP_STAND_INS = dict.fromkeys(_STAND_INS)


def find_whole(text: str, markers: Sequence[str]) -> tuple[int, str]:
    """Where the first marker starts, and which it is; or the text's end, and no marker."""
    found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    return min(found, key=lambda pair: pair[0], default=(len(text), ""))


def find_start(text: str, markers: Sequence[str]) -> int:
    """Where a marker may be starting, or the text's end."""
    for at in range(max(0, len(text) - max(map(len, markers), default=0) + 1), len(text)):
        rest = text[at:]
        if any(len(marker) > len(rest) and marker.startswith(rest) for marker in markers):
            return at
    return len(text)


class StopList:
    """Stop strings, which may hold the text of tokens that a reply does not show.

    One character stands in for each such token, in the stop strings and in the text that they search.
    """

    def __init__(self, stops: Sequence[str], hidden: Mapping[str, int], inclusive: bool = False) -> None:
        joined = "\0".join(stops)
        named = sorted((text for text in hidden if text in joined), key=len, reverse=True)
        stand_ins = dict(zip(named, map(chr, _STAND_INS), strict=False))
        self.stand_ins = {hidden[text]: stand_in for text, stand_in in stand_ins.items()}
        self.inclusive = inclusive
        self.stops = {stop: stop for stop in stops}  # by spelling: a model may also write a tag's letters
        for stop in stops:
            spelling = stop
            for text, stand_in in stand_ins.items():
                spelling = spelling.replace(text, stand_in)
            self.stops[spelling] = stop


class StopStrings:
    """Passes text on up to the first stop string, holding back what may become one."""

    def __init__(self, stops: StopList) -> None:
        self._list, self._spellings = stops, list(stops.stops)
        self._held = ""
        self.hit: str | None = None

    def push(self, text: str, final: bool = False, may_stop: bool = True) -> str:
        text = self._held + text
        at, spelling = find_whole(text, self._spellings if may_stop else ())
        if spelling:
            self.hit = self._list.stops[spelling]
            at += len(spelling) if self._list.inclusive else 0
        elif not final:
            at = find_start(text, self._spellings)
        self._held = text[at:]
        return text[:at].translate(_DROP_STAND_INS) if self._list.stand_ins else text[:at]
