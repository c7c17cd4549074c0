"""Text to tokens, and tokens back to text, whole or as they arrive."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from vdcores._core import InputError
from vdcores.files import read_checkpoint_text

# Some checkpoints mark these as special, but a reply cannot be parsed without them.
_VISIBLE_TAGS = {"<think>", "</think>", "<tool_call>", "</tool_call>"}
_INCOMPLETE = "\ufffd"


def check_unicode(name: str, text: str) -> str:
    """JSON and command lines can carry half a surrogate pair, which native code cannot take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode at character {error.start}") from None
    return text


class Tokenizer:
    """A checkpoint's tokenizer.json. It never truncates or pads."""

    def __init__(self, path: Path) -> None:
        self.definition = read_checkpoint_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"{path} is not a tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: i for i, token in added.items()}
        self.hidden = {i for i, t in added.items() if t.special and t.content not in _VISIBLE_TAGS}
        self.size: int = max(self._tokenizer.get_vocab_size(), max(added, default=0) + 1)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_unicode("the prompt", text)
        # Unlike `encode`, the batch form releases the GIL.
        batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def refuse_huge(self, text: str, max_tokens: int) -> None:
        """Refuses a text that is far too long, at the cost of encoding only its start."""
        size = 16 * max_tokens
        while size < len(text):
            if len(self.encode(text[:size])) > 2 * max_tokens:
                raise InputError(
                    f"the prompt is too long: its {len(text)} characters are far more than "
                    f"the {max_tokens} tokens of max_model_len"
                )
            size *= 4

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of the tokens, special ones included."""
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))


class Detokenizer:
    """Turns a stream of tokens into text, holding back a character until it is whole.

    A token's text depends on its neighbours, so each is decoded behind the last whole piece.
    `context` is the prompt, when the text continues it.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        self._settle([token for token in context[-4:] if token not in tokenizer.hidden])
        if tokenizer.decode(self._anchor).endswith(_INCOMPLETE):
            self._settle([])

    def _settle(self, tokens: list[int]) -> None:
        self._anchor, self._pending = tokens, []
        self._sent = len(self._tokenizer.decode(tokens))

    def push(self, token: int) -> str:
        if token in self._tokenizer.hidden:
            return ""
        self._pending.append(token)
        text = self._tokenizer.decode(self._anchor + self._pending)
        piece = text.rstrip(_INCOMPLETE)[self._sent :]
        self._sent += len(piece)
        if piece and not text.endswith(_INCOMPLETE):
            self._settle(self._pending)
        return piece

    def flush(self) -> str:
        return self._tokenizer.decode(self._anchor + self._pending)[self._sent :]


def find_marker(text: str, markers: Sequence[str]) -> tuple[int, bool]:
    """Where the first marker starts and True; else where one may be starting, and False."""
    if found := [at for marker in markers if (at := text.find(marker)) >= 0]:
        return min(found), True
    longest = max(map(len, markers), default=0)
    for at in range(max(0, len(text) - longest + 1), len(text)):
        if any(marker.startswith(text[at:]) for marker in markers):
            return at, False
    return len(text), False


class StopStrings:
    """Passes text on up to the first stop string, holding back what may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.hit = False

    def push(self, text: str, final: bool = False) -> str:
        text = self._held + text
        at, self.hit = find_marker(text, self._stops)
        if final and not self.hit:
            at = len(text)
        self._held = text[at:]
        return text[:at]
