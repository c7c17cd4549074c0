"""What a checkpoint says of its tokenizer outside tokenizer.json, read in transformers' order."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator
from tokenizers import AddedToken

from vdcores._core import InputError
from vdcores.checks import Flag, Text, validate
from vdcores.files import read_config

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FORCED_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_MISTRALS = ("mistral", "mistral3", "ministral", "ministral3")


def _as_token(value: object) -> AddedToken:
    """A token is written as its text, or as an object with that and its flags."""
    spelling = {"content": value, "special": True} if isinstance(value, str) else value
    if not isinstance(spelling, dict) or not isinstance(spelling.get("content"), str):
        raise ValueError(f"must be a token, not {value!r:.40}")
    flags = {name: validate(Flag, spelling[name], name) for name in _FLAGS if name in spelling}
    return AddedToken(validate(Text, spelling["content"], "content"), **flags)


_Token = Annotated[Any, BeforeValidator(_as_token)]


class TokenizerConfig:
    """`named` holds special tokens by role, such as `eos_token`, and `extra` those without one."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "tokenizer_config.json"
        self.settings = read_config(self.path)
        self._model_config = read_config(folder / "config.json")
        self._family = str(self._model_config.get("model_type"))
        self.is_legacy = "added_tokens_decoder" not in self.settings
        legacy_map = read_config(folder / "special_tokens_map.json") if self.is_legacy else {}
        legacy_ids = read_config(folder / "added_tokens.json") if self.is_legacy else {}
        settings = self.settings | legacy_map
        roles = dict.fromkeys(_ROLES) | settings  # this order decides the ids of new tokens
        named = {k: v for k, v in roles.items() if k.endswith("_token") and isinstance(v, str | dict)}
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        if isinstance(extra, dict):
            named, extra = named | extra, []
        try:
            self.named: dict[str, AddedToken] = validate(dict[str, _Token], named)
            self.extra: list[AddedToken] = validate(list[_Token], extra, "extra_special_tokens")
            listed = settings.get("added_tokens_decoder", {})
            self.added: dict[int, AddedToken] = validate(dict[int, _Token], listed, "added_tokens_decoder")
            ids = validate(dict[Text, int], legacy_ids, "added_tokens.json")
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        special = {token.content for token in (*self.named.values(), *self.extra)}
        self.added |= {i: AddedToken(text, special=text in special) for text, i in ids.items()}

    def missing_tokens(self, present: dict[int, AddedToken]) -> list[AddedToken]:
        """What to add to a tokenizer that has the added tokens `present`, in order."""
        added = self.added | present if self.is_legacy else self.added
        spelled = {repr(token) for token in present.values()}
        tokens = [token for _, token in sorted(added.items()) if repr(token) not in spelled]
        named = {token.content for token in self.named.values()}
        for token in tokens:
            token.special |= token.content in named
        known = {token.content for token in (*present.values(), *tokens)}
        for token in (*self.named.values(), *self.extra):
            if token.content not in known:
                token.special = True
                tokens.append(token)
                known.add(token.content)
        return tokens

    def llama_prefix_scheme(self) -> str | None:
        """Where a space goes before text, if transformers follows these settings and not tokenizer.json."""
        name = str((self._model_config | self.settings).get("tokenizer_class")).removesuffix("Fast")
        if name != "LlamaTokenizer" or self._family in (*_MISTRALS, "mixtral", "phi3"):
            return None
        if not self.settings.get("add_prefix_space", True):
            return "never"
        return "always" if self.settings.get("legacy") else "first"

    def refuse_other_behaviour(self, model: str, pre_tokenizer: str) -> None:
        """Refuses settings under which transformers would not behave as tokenizer.json does."""
        get = self.settings.get
        family = self._family
        has_code = isinstance(get("auto_map"), list) or "AutoTokenizer" in str(get("auto_map"))
        causes = {
            "auto_map": has_code,
            "clean_up_tokenization_spaces": model != "BPE" or get(_FORCED_CLEAN_UP),
            "add_prefix_space": family.startswith("qwen") and '"add_prefix_space":true' not in pre_tokenizer,
            "fix_mistral_regex": family in _MISTRALS and "{Lu}" not in pre_tokenizer,
        }
        for name, matters in causes.items():
            if get(name) and matters:
                raise InputError(
                    f"{self.path}: {name} is not supported; remove it to use tokenizer.json as it is"
                )
