"""An LLM server with a prefill pool and a decode pool.

The public Python API is what this module exports. Everything else may change in any release.
"""

__version__ = "0.1.0"

__all__ = ["__version__"]
