"""Keeps one `Template` for each set of options, since finding out what a template does takes many renders."""

import json
from contextlib import suppress
from functools import cached_property

from dflash_extract.chat.completions import Completions
from dflash_extract.chat.rendered import RenderedChats
from dflash_extract.chat.sandbox import Overrun
from dflash_extract.chat.shapes import Conversation
from dflash_extract.chat.special_tokens import SpecialTokens
from dflash_extract.chat.template import Template
from dflash_extract.chat.trials import TOOL
from dflash_extract.chat.turn_ends import TurnEnds, unlisted_end_tags
from dflash_extract.inputs.rows import Unusable
from dflash_extract.settings import DataSettings
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.errors import DFlashError

# transformers uses these names itself when it renders a template.
_RESERVED = {"messages", "tools", "conversations", "chat_template", "add_generation_prompt", "continue_final_message"}
_MAX_ENTRIES = 256  # every row may bring options of its own


class TemplateCache:
    """The target's chat template under each set of options that the rows have used."""

    def __init__(self, pretrained: PretrainedTarget, settings: DataSettings, special: SpecialTokens) -> None:
        self._pretrained = pretrained
        self._flag_options = settings.chat_template_kwargs or {}
        self._special = special
        self.name = f"the chat template of {settings.model}"  # for messages
        if settings.chat_template:
            self.name = f"--chat-template {settings.chat_template}"
        self._entries: dict[str, Completions] = {}

    def completions_for(self, conversation: Conversation) -> Completions:
        """Return the `Completions`, and with it the template, for this conversation's options."""
        # Tools are part of the key because some targets have a second template for them.
        key = json.dumps([conversation.options, bool(conversation.tools)], sort_keys=True, default=str)
        if key not in self._entries:
            if len(self._entries) == _MAX_ENTRIES:
                self._entries.clear()
            self._entries[key] = Completions(self._working_template(conversation), self._special.stops)
        return self._entries[key]

    @cached_property
    def rendered_chats(self) -> RenderedChats | None:
        """The markup of chats under the flag's options, or None if no template works, since plain text needs none."""
        try:
            template = self.completions_for(Conversation([], options=self._flag_options)).template
            return RenderedChats(template, self._special.stops)
        except Overrun:
            raise
        except (DFlashError, Unusable):
            return None

    @cached_property
    def turn_ends(self) -> TurnEnds:
        """Where answers end under the flag's options. Without a template that works, only listed tokens end them."""
        tags = []
        if self._pretrained.optional_tokenizer and self._pretrained.template:
            for tools in (None, [TOOL]):
                with suppress(DFlashError, Unusable, Overrun):  # the rows that need the template report its fault
                    template = self.completions_for(Conversation([], tools, self._flag_options)).template
                    tags += unlisted_end_tags(template, self._special.stops, self._special.tags_in)
        return TurnEnds(self._pretrained, list(dict.fromkeys(tags)))

    def _working_template(self, conversation: Conversation) -> Template:
        pretrained = self._pretrained
        variables = pretrained.tokenizer.special_tokens_map | conversation.options
        if pretrained.template is None:
            raise DFlashError(f"{pretrained.name} has no chat template; pass --chat-template FILE or give token rows")
        reserved = _RESERVED & set(conversation.options)
        if reserved:
            raise Unusable("a template option with a reserved name", "remove it", min(reserved))

        template = Template(pretrained.template_for(conversation.tools), variables, pretrained.today)
        failure = template.failure()
        if not failure:
            return template
        # A row's own options spoil only that row. Without any, every row would fail in the same way.
        if conversation.options != self._flag_options:
            raise Unusable("the chat template refuses its options", "correct or remove them", failure)
        raise DFlashError(f"{self.name} cannot render even one message ({failure}); correct it or its options")
