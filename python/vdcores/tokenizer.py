"""Text to tokens, and tokens back to text, whole or as they arrive."""

import codecs
import json
import re
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any

import tokenizers

from vdcores._core import InputError
from vdcores.files import read_checkpoint_text
from vdcores.tokenizer_config import TokenizerConfig

# A byte-level vocabulary spells a printable byte as itself, and numbers the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def check_unicode(name: str, text: str) -> str:
    """JSON and command lines can carry half a surrogate pair, which native code cannot take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode at character {error.start}") from None
    return text


def _json_of(stage: Any) -> str:
    return "" if stage is None else str(stage.__getstate__().decode())


def _split_as_llama(tokenizer: Any, scheme: str) -> None:
    steps = tokenizers.decoders
    unprefixed = [] if scheme == "never" else [steps.Strip(" ", 1)]
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), *unprefixed]
    )


class Tokenizer:
    """A checkpoint's tokenizer.json, with the settings beside it. It never truncates or pads."""

    def __init__(self, path: Path) -> None:
        definition, self.config = read_checkpoint_text(path), TokenizerConfig(path.parent)
        try:
            self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"{path} is not a tokenizer: {error}") from None
        self.config.refuse_other_behaviour(type(tokenizer.model).__name__, _json_of(tokenizer.pre_tokenizer))
        if (scheme := self.config.llama_prefix_scheme()) and '"ByteFallback"' in _json_of(tokenizer.decoder):
            _split_as_llama(tokenizer, scheme)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.add_tokens(self.config.missing_tokens(tokenizer.get_added_tokens_decoder()))
        tokenizer.encode_special_tokens = bool(self.config.settings.get("split_special_tokens"))
        added = tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: i for i, token in added.items()}
        self.special: dict[str, int] = {token.content: i for i, token in added.items() if token.special}
        self.size: int = max(tokenizer.get_vocab_size(), max(added, default=0) + 1)
        end = self.config.named.get("eos_token")
        self.end_token = self.added[end.content] if end and end.content else None
        decoder = _json_of(tokenizer.decoder)
        self._is_byte_level, self._has_fallback = '"ByteLevel"' in decoder, '"ByteFallback"' in decoder
        self._bytes = {i: text.encode() for text, i in self.special.items()}

    @property
    def definition(self) -> str:
        """The tokenizer as JSON."""
        return str(self._tokenizer.to_str())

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

    def refuse_control_tokens(self, inputs: object, template: str) -> None:
        """A checkpoint may ask that these be spelled out in a chat. We can only keep them from the model."""
        if not self.config.settings.get("sanitize_control_tokens"):
            return
        text, listed = json.dumps(inputs, ensure_ascii=False), self.config.settings.get("chat_control_tokens")
        for token in self.added:
            is_control = token in self.special or (token in (listed or template) and not token.isspace())
            if is_control and json.dumps(token, ensure_ascii=False)[1:-1] in text:
                raise InputError(
                    f"messages hold the control token {token}, and sanitize_control_tokens in "
                    f"{self.config.path.name} is not supported"
                )

    def encode_end(self, text: str, count: int, add_special_tokens: bool) -> list[int]:
        """The last `count` tokens of a text, at the cost of encoding only its end."""
        size = 16 * count + 1024
        while True:
            tokens = self.encode(text[-size:], add_special_tokens)
            if size >= len(text) or len(tokens) > 2 * count + 64:  # the cut is far from what is kept
                return tokens[-count:]
            size *= 4

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of the tokens, special ones included."""
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def token_bytes(self, token: int, starts_text: bool = False) -> bytes:
        """What the token adds to a text. Some vocabularies drop the space that would start one."""
        if not 0 <= token < self.size:
            return b""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        data = self._bytes[token]
        drops_space = starts_text and data[:1] == b" " and not self._is_byte_level
        return self.decode([token]).encode() if drops_space else data

    def _spell(self, token: int) -> bytes:
        name = self._tokenizer.id_to_token(token) or ""
        if self._is_byte_level:
            return bytes(map(_BYTE_OF.__getitem__, name)) if {*name} <= _BYTE_OF.keys() else name.encode()
        if self._has_fallback and (byte := _FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        return self.decode([token, token])[len(self.decode([token])) :].encode()


class Detokenizer:
    """Turns a stream of tokens into text, holding back a character until it is whole.

    Bytes that make no character become U+FFFD. `context` is the prompt, when the text continues it.
    """

    def __init__(self, tokenizer: Tokenizer, hidden: Set[int], context: Sequence[int] = ()) -> None:
        self._tokenizer, self._hidden = tokenizer, hidden
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._starts_text = all(token in hidden for token in context)
        self._decoder.decode(b"".join(map(tokenizer.token_bytes, context[-3:])))
        self._holds_prompt = True  # which may end within a character

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._tokenizer.token_bytes(token, self._starts_text)
        if self._holds_prompt and not b"\x80" <= data[:1] < b"\xc0":
            self._decoder.reset()
        self._starts_text = self._holds_prompt = False
        return self._decoder.decode(data)

    def flush(self) -> str:
        return "" if self._holds_prompt else self._decoder.decode(b"", final=True)
