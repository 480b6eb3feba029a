"""What the tests that share a SmolLM2 server have in common."""

KEYS = ("first-key", "second-key")
LIMITS = ["--dtype", "float32", "--max-model-len", 1024, "--max-num-batched-tokens", 50]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = "Once upon a time, in a village by the sea, there lived"
