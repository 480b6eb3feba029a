"""Pictures, tiny models that see, and transformers' own answers for both."""

import base64
import io
import json
import random

import torch
import transformers
from PIL import Image, ImageDraw

from engine.models.hub_config import parse_config
from engine.models.transformers_backend.small_case import small_config
from tests.support.architectures import CONFIGS, real_config, save_random
from tests.support.models import GEMMA, TINY, save_byte_tokenizer
from twinpool.frontends.openai.translation import translate_chat
from twinpool.images import decoding
from twinpool.images.sources import ImagesUnreadError
from twinpool.serving.validation import Validator

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = ("SmolVLM", "Qwen3-VL", "Qwen3.5", "Gemma 3", "Gemma 4")
_SIGLIP = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_SMALL_TEXT = TINY | {"vocab_size": 320, "max_position_embeddings": 2048}


def picture(seed, size=(200, 120)):
    """Coloured shapes on white."""
    rng, image = random.Random(seed), Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    for _ in range(6):
        (left, right), (top, bottom) = (sorted(rng.sample(range(side), 2)) for side in size)
        shape = rng.choice([draw.ellipse, draw.rectangle])
        shape((left, top, right, bottom), fill=tuple(rng.randrange(256) for _ in range(3)))
    return image


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return (
        "data:image/png;base64,"
        + base64.b64encode(image if type(image) is bytes else file_of(image)).decode()
    )


def message(*parts, role="user"):
    """In OpenAI's form. A part is text, a picture, a file's bytes, or a URL in a list."""

    def as_part(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": part[0] if type(part) is list else data_url(part)}}

    return {"role": role, "content": list(map(as_part, parts))}


def chat_request(model, messages, **fields):
    """What the front end makes of a chat, with no sandbox."""
    validator = Validator(model.spec.vocab_size, 4096, 4095, (), {})
    body = {"messages": messages, "temperature": 0, "logprobs": True, "max_tokens": 6} | fields
    try:
        translate_chat(model, validator, body)
    except ImagesUnreadError as unread:
        for source in unread.sources:
            image = decoding.decode(decoding.file_in(source.url))
            validator.images[source.key] = model.images.processor.process(image)
    return validator.check(translate_chat(model, validator, body).request, b"").requests[0]


class VisionOracle:
    """transformers from the messages to the logits, with none of Twinpool's code."""

    def __init__(self, folder, **image_options):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="sdpa", experts_implementation="eager"
        )
        own = transformers.PROCESSOR_MAPPING[type(self.model.config)]
        lenient = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
        unused = {
            name: "unused" for name in own.get_attributes() if name not in ("tokenizer", "image_processor")
        }
        self.processor, self.image_options = lenient.from_pretrained(folder, **unused), image_options

    def inputs(self, messages):
        images, converted = [], []
        for each in messages:
            parts = each["content"]
            parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
            urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
            images += [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
            converted.append(
                each | {"content": [{"type": "image"} if "image_url" in p else p for p in parts]}
            )
        text = self.processor.tokenizer.apply_chat_template(
            converted, tokenize=False, add_generation_prompt=True
        )
        options = {"add_special_tokens": False, "return_tensors": "pt"} | self.image_options
        return dict(self.processor(text=[text], images=[images] if images else None, **options))

    @torch.no_grad()
    def check_greedy(self, messages, prompt, token_ids, logprobs, tolerance=1e-3):
        inputs = self.inputs(messages)
        assert list(prompt) == inputs["input_ids"][0].tolist()
        output = torch.tensor([token_ids[:-1]])
        inputs["input_ids"] = torch.cat((inputs["input_ids"], output), dim=1)
        inputs.pop("attention_mask")
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat((inputs[name], 0 * output), dim=1)
        best = self.model(**inputs, use_cache=False).logits[0, -len(token_ids) :].log_softmax(-1).max(-1)
        assert list(token_ids) == best.indices.tolist()
        assert (torch.tensor(logprobs) - best.values).abs().max() < tolerance

    def check_samples(self, messages, request, samples, tolerance=1e-3):
        token_ids, logprobs = [each.token_id for each in samples], [each.logprob for each in samples]
        self.check_greedy(messages, request.prompt, token_ids, logprobs, tolerance)

    def check_reply(self, messages, reply, tolerance=1e-3):
        """Of a chat completion that has token ids and logprobs."""
        (choice,) = reply["choices"]
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        prompt = self.inputs(messages)["input_ids"][0].tolist()
        assert reply["usage"]["prompt_tokens"] == len(prompt)
        self.check_greedy(messages, prompt, choice["token_ids"], logprobs, tolerance)


def save_seeing(folder, family):
    """A tiny random checkpoint, with the family's real chat template and a processor for small tiles."""
    real_config("Gemma 4")  # It skips the test if the real files are not at hand.
    template, named_tokens, more_tokens, describe = _FAMILIES[family]
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_byte_tokenizer(folder))
    tokenizer.add_special_tokens({"additional_special_tokens": [*named_tokens.values(), *more_tokens]})
    tokenizer.chat_template = (CONFIGS.parent / "templates" / f"{template}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | named_tokens))
    config, image_processor, processor = describe(tokenizer.convert_tokens_to_ids)
    save_random(folder, parse_config(json.dumps(config)), transformers.AutoModelForImageTextToText)
    (folder / "preprocessor_config.json").write_text(json.dumps(image_processor))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def _smolvlm(id_of):
    config = {
        "model_type": "idefics3",
        "text_config": _SMALL_TEXT | {"model_type": "llama"},
        "vision_config": _SIGLIP | {"image_size": 96, "patch_size": 8},
        "image_token_id": id_of("<image>"),
        "pad_token_id": 2,
    }
    sizes = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 96}}
    return config, {"image_processor_type": "Idefics3ImageProcessor", **sizes}, {"image_seq_len": 36}


def _gemma3(id_of):
    text = {key: value for key, value in (_SMALL_TEXT | GEMMA).items() if key != "family"}
    config = {
        "model_type": "gemma3",
        "text_config": text,
        "vision_config": _SIGLIP | {"image_size": 96, "patch_size": 8, "vision_use_head": False},
        "mm_tokens_per_image": 36,  # More than its window.
        "image_token_index": id_of("<image_soft_token>"),
    }
    image_processor = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 96, "width": 96}}
    return config, image_processor, {"image_seq_length": 36}


def _gemma4(id_of):
    config = json.loads(small_config(json.dumps(real_config("Gemma 4"))))
    config["vision_config"] |= _SIGLIP | {"num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 16}
    config |= {"image_token_id": id_of("<|image|>"), "audio_config": None}
    return config, {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}, {}


def _qwen(name):
    def describe(id_of):
        config = json.loads(small_config((CONFIGS / f"{name}_config.json").read_text(), 4))
        tower = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2}
        config["vision_config"] |= tower | {"out_hidden_size": config["text_config"]["hidden_size"]}
        config["vision_config"]["deepstack_visual_indexes"] = [0, 1, 2] if "VL" in name else []
        config["image_token_id"] = id_of("<|image_pad|>")
        image_processor = {
            "image_processor_type": "Qwen2VLImageProcessor",
            "size": {"shortest_edge": 32**2 * 40, "longest_edge": 32**2 * 100},
            "patch_size": 16,
        }  # Its colours keep the class's defaults, which differ from each other.
        return config, image_processor, {}

    return describe


_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_FAMILIES = {
    "SmolVLM": ("smolvlm", {}, ["<image>", "<fake_token_around_image>", "<end_of_utterance>"], _smolvlm),
    "Qwen3-VL": ("qwen3_vl", {}, _QWEN_TOKENS, _qwen("Qwen--Qwen3-VL-2B-Instruct")),
    "Qwen3.5": ("qwen3_5_nothink", {}, _QWEN_TOKENS, _qwen("Qwen--Qwen3.5-35B-A3B")),
    "Gemma 3": (
        "gemma3",
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        [],
        _gemma3,
    ),
    "Gemma 4": (
        "gemma4",
        {
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "image_token": "<|image|>",
            "audio_token": "<|audio|>",
            "pad_token": "<unk>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
        [],
        _gemma4,
    ),
}
