"""Saves a random mixture of experts of 1.3B weights, of which a token uses 0.4B, for `benchmarks.race`.

    python -m benchmarks.random_experts FOLDER

It is a Qwen3-MoE in the shape of Granite 3's 1B-A400M, with SmolLM2's tokenizer.
"""

import sys

import torch
import transformers


def main(folder: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = transformers.Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=1024,
        num_hidden_layers=24,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=64,
        num_experts=32,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        norm_topk_prob=True,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
