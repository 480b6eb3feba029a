"""From a body to its answer, with no transport."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from twinpool.calls import Call
from twinpool.choices import Delta
from twinpool.errors import RequestError
from twinpool.generation import Ask, Generation
from twinpool.openai_api.bodies import Body, ChatBody, Chatting, CompletionBody, Tool
from twinpool.openai_api.logprobs import LogprobWriter
from twinpool.openai_api.replies import ChatReply, CompletionReply, Object, Reply
from twinpool.service import Service
from twinpool.text.chat import Chat, Conversation
from twinpool.text.lark import ToolDemand, write_grammar
from twinpool.text.reasoning import ReasoningSplitter
from twinpool.text.tool_calls import ToolCallParser

_ENTRY_CHARS = 20  # Writing one token's logprobs costs about as much as tokenizing this many.


@dataclass(frozen=True)
class Answer:
    """Checked, and not yet begun."""

    service: Service
    call: Call
    body: Body
    generation: Generation
    reply: Reply

    async def whole(self) -> Object:
        async with aclosing(self.service.generate(self.call, self.generation)) as batches:
            deltas = [delta async for batch in batches for delta in batch]
        entries = len(deltas) + sum(len(delta.prompt) for delta in deltas)
        return await self.service.off_loop(_ENTRY_CHARS * entries, self.reply.whole, deltas)

    async def chunks(self) -> AsyncGenerator[list[Object], None]:
        scored = self.generation.options.prompt_logprobs is not None
        async with aclosing(self.service.generate(self.call, self.generation)) as batches:
            async for deltas in batches:
                if scored and (entries := sum(len(delta.prompt) for delta in deltas)):
                    yield await self.service.off_loop(_ENTRY_CHARS * entries, self._chunks_of, deltas)
                else:
                    yield self._chunks_of(deltas)
        yield self.reply.closing_chunks()

    def _chunks_of(self, deltas: list[Delta]) -> list[Object]:
        return [self.reply.chunk(delta) for delta in deltas]


async def complete(service: Service, call: Call, given: bytes | dict[str, Any]) -> Answer:
    body, model = CompletionBody.parse(given), service.model
    service.require_model(body.model)
    service.seat_choices(call, len(body.prompt), body.n)
    special = body.add_special_tokens is not False
    prompts = [
        await service.encode(each, "prompt", special) if isinstance(each, str) else each
        for each in body.prompt
    ]
    changes: dict[str, int] = {"max_tokens": 1} if body.max_tokens == 0 else {}
    if body.echo and body.logprobs is not None:
        changes["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
    options, (shape, param) = body.model_copy(update=changes) if changes else body, body.shape()
    ask = Ask(prompts, options, "prompt", body.logprobs, 16, write_grammar(shape), param)
    generation, echoes = await service.prepare(call, ask), []
    for each in body.prompt if body.echo else ():
        text = (
            each if isinstance(each, str) else await service.off_loop(len(each), model.tokenizer.spell, each)
        )
        echoes += [text] * generation.n
    reply = CompletionReply(model.names[0], call, body, LogprobWriter(model.tokenizer.token_bytes), echoes)
    return Answer(service, call, body, generation, reply)


async def chat(service: Service, call: Call, given: bytes | dict[str, Any]) -> Answer:
    body, model = ChatBody.parse(given), service.model
    service.require_model(body.model)
    (shape, param), demand = body.shape(), _tool_demand(body, model.chat)
    text = await service.render_chat(conversation(body, model.chat))
    prompt = await service.encode(text, "messages", add_special_tokens=False)  # The template adds them.
    thinking = model.chat.thinking_after(text)
    grammar = write_grammar(shape, demand, thinking, model.chat.marker_id)
    options = (
        body.model_copy(update={"max_tokens": body.max_completion_tokens})
        if body.max_completion_tokens
        else body
    )
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    blamed = "tools" if demand and (demand.required or not shape) else param
    generation = await service.prepare(
        call, Ask([prompt], options, "messages", logprobs, None, grammar, blamed)
    )
    names = {tool.function.name for tool in body.tools or () if body.tool_choice != "none"}

    def new_parsers() -> tuple[ReasoningSplitter | None, ToolCallParser | None]:
        reasoning = None if thinking == "no" else ReasoningSplitter(thinking)
        return reasoning, ToolCallParser(model.chat.tool_format, names) if names else None

    reply = ChatReply(model.names[0], call, body, LogprobWriter(model.tokenizer.token_bytes), new_parsers)
    return Answer(service, call, body, generation, reply)


ROUTES: dict[str, Callable[[Service, Call, bytes | dict[str, Any]], Awaitable[Answer]]] = {
    "/v1/completions": complete,
    "/v1/chat/completions": chat,
}


def conversation(body: Chatting, style: Chat) -> Conversation:
    variables = dict(body.chat_template_kwargs or {})
    if (effort := body.reasoning_effort) and style.thinks:
        if "reasoning_effort" in style.template:
            variables["reasoning_effort"] = effort
        elif effort == "none" and "enable_thinking" in style.template:
            variables["enable_thinking"] = False
        else:
            message = "This model's chat template cannot be told that reasoning_effort."
            raise RequestError(message, "reasoning_effort", "unsupported_parameter")
    offered = () if getattr(body, "tool_choice", None) == "none" else body.tools or ()
    continuing = bool(body.continue_final_message)
    return Conversation(
        [message.for_template() for message in body.messages],
        [tool.model_dump(exclude_none=True) for tool in offered],
        variables,
        not continuing if body.add_generation_prompt is None else body.add_generation_prompt,
        continuing,
    )


def _tool_demand(body: ChatBody, style: Chat) -> ToolDemand | None:
    """None where the model is left to write calls as it likes."""
    functions, choice = [tool.function for tool in body.tools or ()], body.tool_choice
    if isinstance(choice, Tool):
        functions = [each for each in functions if each.name == choice.function.name]
    required = choice == "required" or isinstance(choice, Tool)
    if required and not functions:
        raise RequestError("tool_choice asks for a tool that is not in tools.", "tool_choice")
    several = body.parallel_tool_calls is not False and not isinstance(choice, Tool)
    bound = required or not several or body.shape()[0] or any(each.strict for each in functions)
    if not (functions and bound) or choice == "none":
        return None
    no_arguments = {"properties": {}, "additionalProperties": False}
    schemas = {
        each.name: {"type": "object"} | ((each.parameters or no_arguments) if required or each.strict else {})
        for each in functions
    }
    return ToolDemand(style.tool_format, schemas, required, several)
