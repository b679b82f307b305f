"""From a call as it was given to requests that are ready to run. All bad input is refused here."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import msgspec

from ..engines.backend import Limits
from ..engines.bundle.reader import Bundle
from ..errors import ForedraftError, OptionError
from .constraints.compiler import Grammars, GrammarSource, strict_check
from .constraints.constraint import Constraint
from .constraints.grammar import Grammar
from .decoding.call import CheckedCall
from .decoding.request import Request
from .decoding.scope import Scope, Turn
from .images.parts import GivenImage, take_images
from .images.reader import ImageReader
from .images.rows import PromptImages
from .options import Options, parse_options
from .parsing.markers import REASONING_FORMATS, ReasoningFormat
from .parsing.reasoning import opened_by
from .parsing.tools import ToolUse
from .speculation.sources import checked_speculation
from .text.chat_template import ChatTemplate
from .text.prompt_limits import Check, PromptLimits, always_wanted
from .text.prompts import EncodedPrompt, Prompt, PromptEncoder, has_images, is_chat
from .text.tokenizer import Tokenizer

_PROMPT_END = 16  # tokens at a prompt's end, which are enough to hold any reasoning marker


class Call(NamedTuple):
    """A call's prompts and options as the caller gave them, before any checking."""

    prompts: Sequence[Prompt]
    options: Mapping[str, object]
    tools: ToolUse | None = None  # for the server, which finds the calls
    for_chat_api: bool = False  # see `CheckedCall`
    asks_for_reasoning: bool = True  # False if reasoning is separated only because the server always does so
    client: Hashable = None  # see `Scope`
    is_anonymous: bool = False  # such a call shares nothing, except with the earlier turns that it repeats
    transcripts: Sequence[str] = ()  # by prompt, if the caller is anonymous: see `Turn`


class Checked(NamedTuple):
    """A call that has been checked and encoded, but whose grammars are not yet compiled."""

    calls: list[CheckedCall]  # by prompt
    sources: dict[ReasoningFormat | None, GrammarSource]  # by the reasoning that a prompt opens

    @property
    def is_quick_to_compile(self) -> bool:
        return all(source.is_plain for source in self.sources.values())


class Compiled(NamedTuple):
    calls: list[CheckedCall]
    grammars: dict[ReasoningFormat | None, Grammar]  # each request gets a copy


class RequestBuilder:
    def __init__(
        self, bundle: Bundle, tokenizer: Tokenizer, limits: Limits, neural: str | None, images: ImageReader | None
    ) -> None:
        """`limits` are the target's, with the context that was asked for. `neural` names the neural drafter."""
        self.text = text = bundle.manifest.text
        templates = {name: bundle.read_text(file) for name, file in text.chat_templates.items()}
        self.template = ChatTemplate(templates, text.special_tokens)
        self.encoder = PromptEncoder(tokenizer, self.template, text, limits.vocabulary)
        self.grammars = Grammars(tokenizer, limits.vocabulary, text.end_tokens)
        self._tokenizer = tokenizer
        self._limits = limits
        self._prompt_limits = PromptLimits(limits.context)
        self._neural = neural
        self._images = images
        self._why_no_vision = bundle.manifest.why_no_vision or "its model has no image encoder, or it predates those"

    def options(self, given: Mapping[str, object]) -> Options:
        """Return the `given` options, checked and with the bundle's defaults. Raises `ForedraftError` for bad ones."""
        options = parse_options(given, self.text.sampling, self.text.generation)
        size = self._limits.vocabulary
        for name, ids in (("logit_bias", options.logit_bias), ("stop_token_ids", options.stop_token_ids)):
            if ids and max(ids) >= size:
                raise OptionError(
                    name,
                    f"{name} has the token id {max(ids)}, which is outside the model's vocabulary of {size}. Use this "
                    "model's own tokenizer.",
                )
        return checked_speculation(options, self._neural, self._limits.widest_pass)

    def tokenize(self, call: Call, check: Check = always_wanted) -> list[int]:
        """Return the token ids of the call's first prompt, even if the context is too small for them."""
        options = self.options(call.options)
        limits = PromptLimits(self._limits.context, bounds_tokens=False)
        return self._encode(call.prompts[0], options, _scope_of(call, options), limits, check)[0].ids

    def check(self, call: Call, called_at: float, check: Check = always_wanted) -> Checked:
        options = self.options(call.options)
        constraint = Constraint.of(options, call.tools)
        is_constrained = constraint is not None and constraint.is_whole
        if is_constrained and call.options.get("stop") is None:  # the checkpoint's stop strings could only cut it short
            options = msgspec.structs.replace(options, stop=())
        scope = _scope_of(call, options)
        prompts = [self._encode(prompt, options, scope, self._prompt_limits, check) for prompt in call.prompts]
        prediction = None if options.prediction is None else self._encode_prediction(options.prediction)
        calls = [
            CheckedCall(
                prompt,
                options,
                called_at,
                images,
                opened=self._opened_by(prompt),
                prediction=prediction,
                is_constrained=is_constrained,
                for_chat_api=call.for_chat_api,
                tools=call.tools,
                scope=scope,
                turn=Turn(call.transcripts[index]) if call.transcripts else None,
            )
            for index, (prompt, images) in enumerate(prompts)
        ]
        if constraint is None:
            return Checked(calls, {})
        if not call.asks_for_reasoning:  # or a model that wants to write "[" would be led into "[THINK]"
            constraint = constraint._replace(reasoning=self._known_reasoning)
        openings = {each.opened for each in calls}
        return Checked(calls, {opened: self.grammars.source(constraint, opened) for opened in openings})

    def compile(self, checked: Checked, check: Check = always_wanted) -> Compiled:
        group = checked.calls[0].scope.group
        grammars = {opened: self.grammars.compile(source, check, group) for opened, source in checked.sources.items()}
        tools = checked.calls[0].tools
        conforms = strict_check(tools.strict_functions) if tools and tools.strict_functions else None
        return Compiled([call._replace(conforms=conforms) for call in checked.calls], grammars)

    def request(self, compiled: Compiled, prompt: int = 0, choice: int = 0) -> Request:
        """Make the request for choice number `choice` of the call's prompt number `prompt`.

        Further choices take the seeds that follow the first's, and don't compute `prompt_logprobs` again.
        """
        call = compiled.calls[prompt]
        if choice:
            seed = None if call.options.seed is None else call.options.seed + choice
            options = msgspec.structs.replace(call.options, seed=seed, prompt_logprobs=None)
            call = call._replace(options=options, choice=choice)
        grammar = compiled.grammars.get(call.opened)
        return Request(call, self._limits, self.text, self._tokenizer, grammar and grammar.copy())

    @cached_property
    def _known_reasoning(self) -> list[ReasoningFormat]:
        """The reasoning formats whose markers are in the model's chat template or among its added tokens."""
        added = set(self._tokenizer.added_tokens().values())
        return [
            each
            for each in REASONING_FORMATS
            if each.opener in added or any(map(self.template.spells, (each.opener, each.closer)))
        ]

    def _encode(
        self, prompt: Prompt, options: Options, scope: Scope, limits: PromptLimits, check: Check
    ) -> tuple[EncodedPrompt, PromptImages | None]:
        check()
        prompt, given = self._take_images(prompt, limits)
        encoded = self.encoder.encode(prompt, options, limits, check)
        images = None
        if self._images and given:
            ids, images = self._images.place(encoded.ids, given, scope, limits, check)
            encoded = replace(encoded, ids=ids)
        if limits.bounds_tokens and len(encoded.ids) >= limits.context:
            raise limits.too_long(len(encoded.ids))
        return encoded, images

    def _take_images(self, prompt: Prompt, limits: PromptLimits) -> tuple[Prompt, Sequence[GivenImage]]:
        if not is_chat(prompt, limits):
            return prompt, ()
        limits.check_chat(prompt, counts_characters=False)  # the characters of inline images are not text
        if not has_images(prompt):
            return prompt, ()
        if self._images is None:
            raise ForedraftError(
                f"The prompt has an image, and this bundle reads only text: {self._why_no_vision}. Leave the image "
                "out, or export a model that takes images."
            )
        return take_images(prompt, self._images.framing.margin, limits.context)

    def _opened_by(self, prompt: EncodedPrompt) -> ReasoningFormat | None:
        return opened_by(self._tokenizer.spell(prompt.ids[-_PROMPT_END:]), prompt.continued or "")

    def _encode_prediction(self, text: str) -> list[int]:
        if len(text) > (most := self._prompt_limits.characters):
            raise OptionError("prediction", f"prediction has {len(text)} characters, and the limit is {most}. Cut it.")
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return [token for token in ids if token < self._limits.vocabulary]


def _scope_of(call: Call, options: Options) -> Scope:
    scope = Scope(call.client, options.cache_salt)
    return scope.for_one_call() if call.is_anonymous else scope
