"""The target's special tokens as they appear in text: BOS, the stop tokens and the rest."""

import re
from functools import cached_property

from dflash_extract.chat.markup import TAG
from dflash_extract.target.pretrained import PretrainedTarget

_MATCHES_NOTHING = "(?!)"


class SpecialTokens:
    """Reads the tokenizer only on first use, since token rows work with a target that has none."""

    def __init__(self, pretrained: PretrainedTarget) -> None:
        self._pretrained = pretrained

    def occur_in(self, text: str) -> bool:
        """Say whether any special token stands in the text."""
        return self._pattern.search(text) is not None

    def begin(self, text: str) -> bool:
        """Say whether the text starts with a special token."""
        return self._pattern.match(text) is not None

    def tags_in(self, text: str) -> list[str]:
        """Return the special tokens in a template's markup, and whatever else has the form of a tag."""
        return [tag for tag in re.findall(f"{TAG.pattern}|{self._pattern.pattern}", text) if tag.strip()]

    def with_bos(self, text: str) -> str:
        """Begin the text with one BOS token, if the tokenizer begins plain text with one."""
        if text.startswith(self._bos):
            return text
        return self._bos + text

    def with_stop(self, completion: str, prompt: str) -> str:
        """End a completion with a stop token: its own, or the one that ends the prompt's turns, or else EOS."""
        if completion.rstrip().endswith(self.stops):
            return completion.rstrip()
        for stop in self.stops:
            if stop in prompt[1:]:  # one at the very start ends no turn: BOS may be a stop token too
                return completion + stop
        return completion + (self._pretrained.tokenizer.eos_token or "")

    @cached_property
    def stops(self) -> tuple[str, ...]:
        """The text of each token at which an engine stops generating."""
        texts = [self._pretrained.tokenizer.decode([token]) for token in self._pretrained.stop_ids]
        return tuple(text for text in texts if text)

    @cached_property
    def _bos(self) -> str:
        tokenizer = self._pretrained.tokenizer
        adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        return tokenizer.bos_token if adds_bos else ""

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        added = self._pretrained.tokenizer.added_tokens_decoder.values()
        alternatives = [re.escape(token.content) for token in added if token.special]
        return re.compile("|".join(alternatives) or _MATCHES_NOTHING)
