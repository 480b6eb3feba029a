"""Where results that are slow to compute, and safe to delete, are kept between starts."""

import os
from pathlib import Path


def cache_home() -> Path:
    if chosen := os.environ.get("TWINPOOL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "twinpool"
