"""The fields of other servers and APIs: normalized to OpenAI's where they mean the same, or refused.

The functions take unchecked JSON. What they do not recognise is left for validation to refuse.
"""

from typing import Any

from twinpool.errors import RequestError
from twinpool.images import marks

Object = dict[str, Any]

# Fields that would change the answer and are not honoured, with the values that ask for nothing.
# Any other unknown field is ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI
    "suffix": ("",), "functions": ([],), "function_call": ("none", "auto"), "audio": (),
    "modalities": (["text"],), "web_search_options": (),
    # vLLM
    "use_beam_search": (False,), "guided_grammar": (), "guided_whitespace_pattern": (), "structural_tag": (),
    "bad_words": ([],), "allowed_token_ids": (), "chat_template": (), "truncation_side": ("left",),
    "prompt_embeds": (), "documents": ([],), "logits_processors": ([],),
    "thinking_token_budget": (-1,), "include_reasoning": (True,), "logprob_token_ids": (),
    "return_tokens_as_token_ids": (False,), "repetition_detection": (), "watermarking": (False,),
    # SGLang
    "ebnf": ("",), "stop_regex": ("", []), "lora_path": (), "custom_logit_processor": (), "input_ids": (),
    "session_params": (), "separate_reasoning": (True,), "task": (), "watermark": (False,),
    # llama.cpp
    "grammar": ("",), "lora": ([],), "typical_p": (1,), "tfs_z": (1,), "top_n_sigma": (-1, 0),
    "dynatemp_range": (0,), "xtc_probability": (0,), "dry_multiplier": (0,), "mirostat": (0,),
    "adaptive_target": (-1,), "samplers": (), "min_keep": (0, 1), "n_indent": (0,), "n_probs": (0,),
    "post_sampling_probs": (False,), "t_max_predict_ms": (-1, 0), "reasoning_budget_tokens": (-1,),
    "thinking_budget_tokens": (-1,), "reasoning_format": ("auto", "deepseek"), "repeat_last_n": (-1,),
    # TGI
    "tool_prompt": ("",), "guideline": ("",),
    # Those that one route has and the other does not.
    "echo": (False,), "tools": ([],), "tool_choice": ("none", "auto"), "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,), "continue_final_message": (False,),
}  # fmt: skip

_ALIASES = {
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "no_stop_trim": "include_stop_str_in_output",
    "json_schema": "guided_json",
    "regex": "guided_regex",
}
_IMAGE_PARTS = ("image_url", "input_image", "image")
_MEDIA_PARTS = (
    *("input_audio", "audio_url", "audio", "video_url", "input_video", "video"),
    *("file", "input_file", "image_embeds", *_IMAGE_PARTS),
)
_THOUGHT_PARTS = ("thinking", "reasoning")
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # By type.


def normalize_body(body: Object) -> Object:
    body = dict(body)
    if body.get("n_predict") == -1:  # No limit.
        del body["n_predict"]
    for alias, name in _ALIASES.items():
        if (value := body.pop(alias, None)) is not None:
            _set(body, name, value, alias)
    if body.get("repetition_penalty") in (None, 1):  # Then the penalty's window does not matter.
        body.pop("repeat_last_n", None)
    return body


def normalize_thinking(body: Object) -> Object:
    """OpenRouter's `reasoning` and Anthropic's `thinking`, both of which SGLang takes."""
    body = dict(body)
    for name in ("reasoning", "thinking"):
        asked = body.get(name)
        if isinstance(asked, bool):
            _set(body, "enable_thinking", asked, name)
        elif isinstance(asked, dict):
            for key in filter(asked.get, ("max_tokens", "budget_tokens", "exclude")):
                raise unsupported(f"{name}.{key}")
            if asked.get("effort") is not None:
                _set(body, "reasoning_effort", asked["effort"], name)
            if asked.get("enabled") is not None:
                _set(body, "enable_thinking", asked["enabled"], name)
            if asked.get("type") in ("enabled", "disabled"):
                _set(body, "enable_thinking", asked["type"] == "enabled", name)
    return body


def normalize_message(message: Object) -> Object:
    message = dict(message)
    if message.get("role") == "function":  # This and `function_call` are OpenAI's older spellings.
        message["role"] = "tool"
    if (call := message.pop("function_call", None)) and not message.get("tool_calls"):
        message["tool_calls"] = [{"function": call}]
    if not message.get("content") and message.get("refusal"):
        message["content"] = message["refusal"]
    if isinstance(parts := message.get("content"), list):
        thoughts = [part for part in parts if _is_type(part, *_THOUGHT_PARTS)]
        if thoughts:
            message["content"] = [part for part in parts if not _is_type(part, *_THOUGHT_PARTS)]
            texts = (part.get(part["type"], part.get("text")) for part in thoughts)
            message["reasoning_content"] = "\n".join(map(text_of, texts))
    return message


def text_of(content: Any, with_images: bool = False) -> str:
    """Joins a message's content parts. An image becomes a mark, and other media raise `ValueError`."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if with_images and _is_type(part, *_IMAGE_PARTS):
            texts.append(marks.mark(_image_url(part)))
            continue
        if _is_type(part, *_MEDIA_PARTS):
            raise ValueError(
                f"{part['type']} parts are not supported, only text{' and images' * with_images}"
            )
        if _is_type(part, "redacted_thinking"):  # Only the server that wrote it can read it.
            continue
        text = part.get(_TEXT_KEYS[part["type"]]) if _is_type(part, *_TEXT_KEYS) else part
        if not isinstance(text, str):
            raise ValueError('should be text, or a list of parts like {"type": "text", "text": "..."}')
        texts.append(text)
    return marks.join_parts(texts, "\n")


def _image_url(part: Object) -> str:
    """Chat nests it in `image_url`, where Responses has it bare. transformers calls it `url` or `image`."""
    given = part.get("image_url") or part.get("url") or part.get("image")
    url = given.get("url") if isinstance(given, dict) else given
    if not (url and isinstance(url, str)):
        raise ValueError(f'{part["type"]} parts need a URL, as in {{"image_url": {{"url": "data:..."}}}}')
    return url.strip()


def normalize_tool(tool: Object) -> Object:
    """The Responses API has a function's fields beside `type`. TGI also calls `parameters` `arguments`."""
    function = tool.get("function")
    if function is None and "name" in tool:
        function = {name: value for name, value in tool.items() if name != "type"}
        return {"type": tool.get("type", "function"), "function": function}
    if isinstance(function, dict) and "arguments" in function and "parameters" not in function:
        renamed = {"parameters" if name == "arguments" else name: value for name, value in function.items()}
        return tool | {"function": renamed}
    return tool


def normalize_tool_choice(choice: Any) -> Any:
    if _is_type(choice, "none", "auto", "required", "any"):
        choice = choice["type"]
    if _is_type(choice, "allowed_tools"):
        return choice.get("allowed_tools", choice)
    return "required" if choice == "any" else choice


def unsupported(name: str) -> RequestError:
    return RequestError(f"{name} is not supported with this value.", name, "unsupported_parameter")


def _is_type(value: Any, *types: str) -> bool:
    return isinstance(value, dict) and value.get("type") in types


def _set(body: Object, name: str, value: Any, given_as: str) -> None:
    if body.get(name) not in (None, value):
        raise RequestError(f"{given_as} and {name} cannot both be honoured.", given_as)
    body[name] = value
