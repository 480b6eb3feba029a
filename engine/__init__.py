"""Runs a model: scheduling, weights, kernels, the KV cache and sampling."""
