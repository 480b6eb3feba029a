"""The real model, tiny random ones, and transformers' answers for both."""

import json
import re
import shutil
from dataclasses import replace

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine.distributed.parallel import Shard
from engine.execution.kv_cache import KVCache
from engine.execution.loading import choose_kernels
from engine.execution.runner import Runner
from engine.models.checkpoint import Checkpoint
from engine.models.config import read_spec
from engine.models.files import fetch_weights
from engine.models.loading import build_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU = torch.device("cpu")
TINY = {
    "vocab_size": 259,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
MOE = {
    "family": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20,
    "norm_topk_prob": True, "mlp_only_layers": [0],
}  # fmt: skip
GEMMA = {
    "family": "gemma3_text", "num_hidden_layers": 4, "sliding_window": 24, "query_pre_attn_scalar": 40,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}  # fmt: skip


def save_tiny(folder, family="llama", dtype=torch.float32, max_shard_size="1GB", **config):
    """A random checkpoint with a byte tokenizer. Norms and biases are random too, so they matter."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **TINY | config)
    )
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=1.0 if "norm" in name else 0.0, std=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return save_byte_tokenizer(folder)


def save_with_draft(folder, layers=12, **config):
    """Two models, of which the second is the first layer of the first. The other layers add little."""
    main = save_tiny(folder / "main", num_hidden_layers=layers, **config)
    draft = shutil.copytree(main, folder / "draft")
    later = re.compile(r"layers\.[1-9]")
    edit_config(draft, num_hidden_layers=1)
    # A random model is unsure of every token, and such draft tokens would be left unchecked.
    edit_weights(draft, lambda tensors: tensors | {"lm_head.weight": 8 * tensors["lm_head.weight"]})
    edit_weights(
        draft, lambda tensors: {name: each for name, each in tensors.items() if not later.search(name)}
    )
    edit_weights(
        main,
        lambda tensors: {name: each * (0.2 if later.search(name) else 1) for name, each in tensors.items()},
    )
    return main, draft


def save_byte_tokenizer(folder):
    pieces = ["<s>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    )
    wrapped.save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, change, name="model.safetensors", save_as=None):
    """`change` takes the tensors by name, and returns the new ones."""
    tensors = {key: value.clone() for key, value in change(load_file(folder / name)).items()}
    save_file(tensors, folder / (save_as or name), {"format": "pt"})


def triton_kernels(spec, device, dtype, multiprocessors=2):
    """Planned for a small GPU, since the interpreter runs programs one by one."""
    from engine.kernels.cuda.attention import TritonAttention
    from engine.kernels.cuda.kernels import TritonKernels
    from engine.kernels.cuda.tiles import Architecture

    architecture = Architecture(Architecture.of(device).capability, multiprocessors)
    return TritonKernels(device, dtype, TritonAttention(spec, dtype, architecture))


def load_runner(
    folder, blocks=128, dtype=torch.float32, kernels=None, quantization="none", backend="auto", **changes
):
    spec = replace(read_spec(folder, backend=backend), **changes)
    kernels = kernels or choose_kernels(spec, CPU, dtype, 2, print, has_spare_memory=True)
    model = build_model(
        Shard(spec), Checkpoint(fetch_weights(str(folder))), kernels, quantization=quantization
    )
    cache = KVCache(spec, blocks, dtype, kernels.device)
    cache.storage.fill_(
        0x7F if spec.fp8_kv else float("nan")
    )  # So that reading a slot which was never written shows.
    return Runner(model, cache)


class Oracle:
    def __init__(self, folder, model=None):
        self.model = model or transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", use_kernels=False
        )

    @torch.no_grad()
    def check_greedy(self, prompt, token_ids, logprobs, tolerance=1e-3):
        """Each token is transformers' first choice after those before it, and as likely."""
        logits = self.model(torch.tensor([[*prompt, *token_ids[:-1]]]), use_cache=False).logits
        best = logits[0, -len(token_ids) :].log_softmax(-1).max(-1)
        assert list(token_ids) == best.indices.tolist()
        assert (torch.tensor(logprobs) - best.values).abs().max() < tolerance

    @torch.no_grad()
    def next_logits(self, token_ids):
        return self.model(torch.tensor([token_ids])).logits[0, -1]

    @torch.no_grad()
    def logprobs(self, token_ids):
        """Of each token but the first."""
        ids = torch.tensor(token_ids)
        return self.model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()

    def check_samples(self, prompt, samples, tolerance=1e-3):
        self.check_greedy(prompt, [s.token_id for s in samples], [s.logprob for s in samples], tolerance)
