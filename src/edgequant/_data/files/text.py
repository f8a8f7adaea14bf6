"""A file of plain text."""

import json
from pathlib import Path

from edgequant._errors import Error

_MOST_BYTES = 16 << 20


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise Error(f"{path} is over {_MOST_BYTES >> 20} MiB. A few hundred KiB of text are enough.")
        text = path.read_text(json.detect_encoding(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise Error(f"Cannot read {path} as text: {error}. Give one UTF-8 file.") from error
    if not text.strip():
        raise Error(f"{path} holds no text.")
    return text
