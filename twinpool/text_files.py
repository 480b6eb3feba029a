"""Opens the text files that users give."""

import json
from pathlib import Path
from typing import TextIO

from engine.errors import SetupError


def open_text(path: Path) -> TextIO:
    """In UTF-8, -16 or -32. A byte that is none of these reads as a lone surrogate."""
    try:
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file")
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        return path.open(encoding=encoding, errors="surrogateescape" if "utf-8" in encoding else "replace")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
