"""A decoder's data: token ids in any batches, or a text file, as windows that each start a text."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgequant._build.decoding import token_rows
from edgequant._build.manifest import Decoder
from edgequant._errors import Error

from .files.text import read_text

_LONGEST_WINDOW = 512  # A window's logits are held in memory.
_FILE_WINDOWS, _FILE_WINDOW = 32, 256  # More text takes longer, and gains little.


def texts_in(data: Any, model: Any, decoder: Decoder, most: int | None = _FILE_WINDOWS) -> Iterator[torch.Tensor]:
    """Each is [1, tokens], without padding. Of a file, at `most` so many are taken, spread evenly."""
    if isinstance(data, str | os.PathLike):
        data = _from_file(Path(data), model, min(decoder.context, _FILE_WINDOW), most)
    is_batch = isinstance(data, Mapping) or hasattr(data, "shape") or not isinstance(data, Iterable)
    rows = (row for batch in ([data] if is_batch else data) for row in _rows(batch))
    found = (part for row in rows for part in row.split(min(decoder.context, _LONGEST_WINDOW)) if len(part) > 1)
    if (first := next(found, None)) is None:  # One token has no next one to be judged by.
        raise Error("The data holds no text of two tokens or more.")
    return (torch.from_numpy(token_rows(window, decoder)) for window in itertools.chain([first], found))


def _rows(batch: Any) -> list[torch.Tensor]:
    if isinstance(batch, tuple | list) and batch and np.ndim(batch[0]):
        batch = batch[0]  # The rest are labels.
    ids, mask = (batch.get("input_ids"), batch.get("attention_mask")) if isinstance(batch, Mapping) else (batch, None)
    try:
        rows = torch.atleast_2d(torch.as_tensor(ids, device="cpu"))
    except (TypeError, ValueError, RuntimeError):
        rows = None
    if rows is None or rows.ndim != 2 or rows.is_floating_point():
        raise Error(
            "A decoder's data is a text file's path, or batches of token ids: tensors of [texts, tokens], or what a "
            f"tokenizer gives with return_tensors='pt'. This is {batch!r:.80}."
        )
    kept = torch.ones_like(rows) if mask is None else torch.as_tensor(mask, device="cpu").reshape(rows.shape)
    return [row[is_kept.bool()] for row, is_kept in zip(rows, kept, strict=True)]


def tokenizer_of(model: Any) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    except Exception as error:
        raise Error(f"No tokenizer came with {model.name_or_path!r}, so pass token ids. ({error})") from error
    if not tokenizer("a", add_special_tokens=False).input_ids:  # Without its files, it is made empty.
        raise Error(f"No tokenizer came with {model.name_or_path!r}, so pass token ids.")
    return tokenizer


def _from_file(path: Path, model: Any, length: int, most: int | None) -> list[torch.Tensor]:
    text, tokenizer = read_text(path), tokenizer_of(model)
    start = tokenizer("").input_ids[:1]  # Some models expect a token before every text.
    start = start if start == [tokenizer.bos_token_id] else []
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    firsts = range(0, len(tokens), step := length - len(start))
    chosen = np.linspace(0, len(firsts), min(most or len(firsts), len(firsts)), endpoint=False, dtype=int)
    return [torch.tensor(start + tokens[firsts[at] : firsts[at] + step]) for at in chosen]
