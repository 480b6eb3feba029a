"""The tiers behind a worker's KV pool: what they hold, and which blocks are copied when. Pure."""
