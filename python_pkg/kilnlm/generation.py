"""Checks a prompt and its options, and makes the reply that turns the engine's draws into chunks."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from kilnlm.artifact import Manifest
from kilnlm.errors import ContextLengthError, KilnError
from kilnlm.messages import Message, check_messages
from kilnlm.options import GenerateOptions, Settings, in_range, resolve_options
from kilnlm.reply import Reply
from kilnlm.sampling import Draw, Request
from kilnlm.structured.calls import HERMES, MISTRAL, CallFormat, CallParser
from kilnlm.structured.prompt import as_plain_text, complete_tools, has_calls, native_format, with_short_ids
from kilnlm.structured.shape import OPTIONS, Shape, read_shape
from kilnlm.tokenizer import Tokenizer
from kilnlm.vocabulary import Logprobs, Vocabulary

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from kilnlm.structured.grammar import Grammars
    from kilnlm.template import ChatTemplate, Templates

TokenIds: TypeAlias = "Sequence[int] | NDArray[np.integer]"
Prompt: TypeAlias = "str | TokenIds"

_CHAT_OPTIONS = ("tools", "chat_template_kwargs")


class ReplyOptions(GenerateOptions, total=False):
    response_format: dict[str, Any] | None
    tools: Sequence[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class Generator:
    def __init__(self, manifest: Manifest, tokenizer_json: str | bytes, chat_template: "Templates | None") -> None:
        self._manifest = manifest
        self._context_length = manifest["context_length"]
        self.tokenizer = Tokenizer(tokenizer_json, manifest["stop_token_ids"], self._context_length)
        self._vocabulary = Vocabulary(self.tokenizer)
        self._chat_template = chat_template

    @cached_property
    def template(self) -> "ChatTemplate":
        if self._chat_template is None:
            raise KilnError("This model has no chat template, so it cannot chat. It can still continue a plain prompt.")
        from kilnlm.template import ChatTemplate  # Only chat pays for importing Jinja.

        return ChatTemplate(self._chat_template, self._manifest["special_tokens"], self.tokenizer)

    def check_ids(self, ids: TokenIds) -> list[int]:
        """The ids as a list, if they are in the vocabulary and fit the context."""
        if hasattr(ids, "tolist"):
            ids = ids.tolist()
        if not isinstance(ids, list | tuple | range):
            raise KilnError(f"Expected a list of token ids, not {reprlib.repr(ids)}.")
        if not ids:
            raise KilnError("The prompt is empty.")
        if len(ids) > self._context_length:
            raise ContextLengthError(
                f"The prompt has {len(ids)} tokens, but the model's context holds {self._context_length}."
            )
        highest = self._manifest["spec"]["vocab_size"] - 1
        if set(map(type, ids)) == {int} and 0 <= min(ids) <= max(ids) <= highest:
            return list(ids)
        is_token = in_range(Integral, 0, highest)
        for token_id in ids:
            if not is_token(token_id):
                raise KilnError(f"A token id must be an integer from 0 to {highest}, not {reprlib.repr(token_id)}.")
        return [int(token_id) for token_id in ids]

    def encode_prompt(self, text_or_ids: Prompt) -> list[int]:
        """The ids of a prompt that leaves room for a reply."""
        ids = self.check_ids(self.tokenizer.encode(text_or_ids) if isinstance(text_or_ids, str) else text_or_ids)
        if len(ids) == self._context_length:
            raise ContextLengthError(
                f"The prompt fills the model's context of {len(ids)} tokens, leaving no room for a reply."
            )
        return ids

    def reply(self, text_or_ids: Prompt, options: Mapping[str, Any]) -> Reply:
        """Bad input fails here, not at the first chunk."""
        for name in _CHAT_OPTIONS:
            if options.get(name) is not None:
                raise KilnError(f"{name} goes through the chat template, so it needs messages and not a plain prompt.")
        settings, shape = self._settings(options), read_shape(options)
        prompt = self.encode_prompt(text_or_ids)
        continues_text = self.tokenizer.has_text(prompt[-1]) and not shape.needs_grammar
        return self._reply(prompt, settings, shape, HERMES, continues_text)

    def chat_reply(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Reply:
        settings, shape = self._settings(options), read_shape(options)
        messages, tools, form = check_messages(messages), complete_tools(shape.tools), None
        if tools or has_calls(messages):
            form = native_format(self.template, tools)
            if form is None:
                messages, tools = as_plain_text(messages, tools), []
                # A model that has not learned to call tools has not learned to stop calling them.
                shape = replace(shape, single_call=shape.single_call or not options.get("parallel_tool_calls"))
            elif form.marker == MISTRAL.marker:
                messages = with_short_ids(messages)
        prompt = self.template.encode(messages, tools or None, options.get("chat_template_kwargs"))
        return self._reply(self.encode_prompt(prompt), settings, shape, form or HERMES, False)

    def describe(self, draw: Draw) -> Logprobs:
        return self._vocabulary.describe(draw)

    def _settings(self, options: Mapping[str, Any]) -> Settings:
        rest = {name: value for name, value in options.items() if name not in (*OPTIONS, *_CHAT_OPTIONS)}
        return resolve_options(rest, self._manifest["sampling"], self._manifest["spec"]["vocab_size"])

    def _reply(
        self, prompt: list[int], settings: Settings, shape: Shape, form: CallFormat, continues_text: bool
    ) -> Reply:
        if settings.ignore_eos and shape.needs_grammar:
            raise KilnError("ignore_eos cannot be combined with a schema, because nothing may follow its JSON.")
        named = self.tokenizer.special_ids(settings.stop)
        request = Request(
            prompt,
            settings.sampling,
            min(settings.max_tokens, self._context_length - len(prompt)),
            named if settings.ignore_eos else [*self._manifest["stop_token_ids"], *named],
            self._grammars.constraint(shape, form) if shape.needs_grammar else None,
        )
        # The model's own stop strings would cut JSON short that happens to hold one.
        own_stops = self._manifest.get("stop_strings", []) if shape.may_be_prose and not settings.ignore_eos else []
        parser = CallParser(form, shape.arguments, shape.single_call or form.bare) if shape.arguments else None

        def reseeded(seed: int) -> Reply:
            other = replace(settings, sampling=replace(settings.sampling, seed=seed))
            return self._reply(prompt, other, shape, form, continues_text)

        stops = [*settings.stop, *own_stops]
        return Reply(request, self.tokenizer, self._vocabulary, stops, parser, continues_text, reseeded)

    @cached_property
    def _grammars(self) -> "Grammars":
        from kilnlm.structured.grammar import Grammars  # Only a schema pays for importing llguidance.

        size = self._manifest["spec"]["vocab_size"]
        return Grammars(self.tokenizer, self._vocabulary, size, self._manifest["stop_token_ids"])
