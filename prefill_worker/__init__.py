"""The prefill role: reads prompts, samples each one's first token and hands its KV on. Pure."""
