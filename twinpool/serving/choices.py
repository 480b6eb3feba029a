"""Turns the tokens of one choice into text: detokenizing, reasoning and stop strings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.scheduling.request import FinishReason, Request, Sample, Token
from twinpool.errors import RequestError
from twinpool.serving.validation import ValidatedRequest
from twinpool.text.parsing.reasoning import Splitter
from twinpool.text.stream import Detokenizer, StopStrings

if TYPE_CHECKING:
    from twinpool.serving.model import Model


@dataclass(slots=True)
class Delta:
    """One token. Its text may be empty, or include text held back from earlier ones."""

    index: int  # Of its choice.
    text: str
    sample: Sample
    finish_reason: FinishReason | None
    stop_string: str = ""  # The one that ended the choice.
    prompt: Sequence[Sample] = ()  # With the first token, if the prompt's logprobs were asked for.
    reasoning: str = ""  # The thought, which is not part of `text`.
    offset: int = 0  # Where the token starts in the generated text.


class Choice:
    """Tokens are decoded, then the thought is set apart, and then stop strings bound what is left."""

    def __init__(
        self, index: int, engine_request: Request, validated: ValidatedRequest, model: "Model"
    ) -> None:
        options, output, tokenizer = validated.options, validated.output, model.tokenizer
        self._index, self._min_tokens = index, options.min_tokens or 0
        preceding = () if output.starts_message else engine_request.prompt
        self._detokenizer = Detokenizer(tokenizer.decode, preceding, tokenizer.standalone_texts)
        self._special_texts, self._markers = tokenizer.special_texts, output.markers
        self._keeps_special = options.skip_special_tokens is False
        self._splitter = output.new_splitter()
        self._stop_strings = [stop for stop in options.stop or () if stop]
        thought_end = output.reasoning_format.end if output.reasoning_format else ""
        # A stop string that is the thought's closing marker asks for the thought alone.
        self._stop_after_thought = thought_end if thought_end in map(str.strip, self._stop_strings) else ""
        self._stops = None
        if self._stop_strings:
            is_in_thought = self._splitter and self._splitter.thinking != "no"
            keep_match = bool(options.include_stop_str_in_output)
            self._stops = StopStrings(self._stop_strings, keep_match, "" if is_in_thought else output.prefill)
        self._decoded_chars = 0
        self.prompt = [] if engine_request.prompt_logprobs is None else [Sample(engine_request.prompt[0])]
        self.tokens = self.late_tokens = 0
        self.last_token_s = 0.0
        self.finished = False

    def add(self, token: Token) -> Delta:
        sample, reason = token.sample, token.finish_reason
        if sample.failure:
            raise RequestError(
                "The grammar cannot be followed further", code="grammar", detail=sample.failure
            )
        self.tokens += 1
        text = special = ""
        if reason != "stop":
            text = self._detokenizer.add(sample.token_id)
            if sample.token_id in self._special_texts:
                special = self._special_texts[sample.token_id]
                if self._keeps_special or special in self._markers:
                    text, special = text + self._detokenizer.flush() + special, ""
        if reason:
            text += self._detokenizer.flush()
        prompt = self.prompt if self.tokens == 1 else ()
        delta = Delta(self._index, text, sample, reason, prompt=prompt, offset=self._decoded_chars)
        self._decoded_chars += len(text)
        if self._splitter:
            self._split_thought(self._splitter, delta)
        if self._stops and self.tokens > self._min_tokens and not delta.stop_string:
            self._apply_stops(self._stops, delta, special)
        self.finished = delta.finish_reason is not None
        return delta

    def _split_thought(self, splitter: Splitter, delta: Delta) -> None:
        was_thinking = splitter.thinking == "yes"
        delta.reasoning, delta.text = splitter.add(delta.text, last=delta.finish_reason is not None)
        if was_thinking and splitter.thinking != "yes" and self._stop_after_thought:
            delta.text = ""
            delta.finish_reason, delta.stop_string = "stop", self._stop_after_thought

    def _apply_stops(self, stops: StopStrings, delta: Delta, special: str) -> None:
        """`special` is the spelling of a special token, which only a stop string that holds it can see."""
        text = stops.add(delta.text)
        is_in_thought = self._splitter and self._splitter.thinking == "yes"
        if (
            special
            and not (stops.matched or is_in_thought)
            and any(special in stop for stop in self._stop_strings)
        ):
            text += stops.add(special, hidden=True)
        delta.text = text + (stops.flush() if delta.finish_reason else "")
        if stops.matched:
            delta.finish_reason, delta.stop_string = "stop", stops.matched


def new_choices(model: "Model", validated: ValidatedRequest) -> list[Choice]:
    return [Choice(index, each, validated, model) for index, each in enumerate(validated.requests)]
