"""LoRA adapters: read by the front end, sent to workers a layer at a time, and kept there in slots."""
