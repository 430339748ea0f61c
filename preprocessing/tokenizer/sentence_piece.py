"""SentencePiece, as in XLM-R. It writes a space as "▁", and puts one before the first word too."""

import re
import string
from functools import cached_property

import tokenizers
from tokenizers import Regex, pre_tokenizers

from bertforge.preprocessing.tokenizer.encoding import steps_of
from bertforge.preprocessing.tokenizer.whole_text import WholeTextTokenizer

SPACE = "▁"
_METASPACE = ("Metaspace", SPACE, "always")
_BYTE = re.compile("<0x([0-9A-F]{2})>")  # what some spell an unknown character with


class SentencePieceTokenizer(WholeTextTokenizer):
    def spelling(self, token: str) -> bytes:
        if byte := _BYTE.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace(SPACE, " ").encode()

    def as_token(self, text: str) -> str:
        return text.replace(" ", SPACE)

    def _own_spaces(self) -> bytes:
        first, *others = steps_of(self.backend.pre_tokenizer)
        is_by_words = first["type"] == "WhitespaceSplit" and all(one.get("prepend_scheme") != "first" for one in others)
        # Only the space is sure to outlast SentencePiece's table of replacements.
        return b" " if is_by_words and self._has_local_normalizer("Precompiled") else b""

    @cached_property
    def _plain_pattern(self) -> str | None:
        _, *others = steps_of(self.backend.pre_tokenizer)
        if [(one["type"], one.get("replacement"), one.get("prepend_scheme")) for one in others] != [_METASPACE]:
            return None
        printable = self._unchanged(string.ascii_letters + string.digits + string.punctuation)
        return f" [{printable}]+"

    @cached_property
    def _corpus_backend(self) -> tokenizers.Tokenizer:
        """The model has the special tokens among its own, so a text that spells one is cut after the first letter."""
        backend = self._with_special_tokens_as_text()
        special = [token.content for token in self.added_tokens if token.special and len(token.content) > 1]
        pattern = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in special)
        cut = pre_tokenizers.Split(Regex(pattern), "merged_with_previous")
        backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, cut])
        return backend
