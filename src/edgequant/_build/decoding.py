"""Feeding text to a decoder's file, which keeps the keys and values of all that it has read."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from edgequant._errors import Error

from .calls import Runner
from .manifest import Decoder


def token_rows(ids: Any, decoder: Decoder, more: int = 0) -> np.ndarray:
    """As [texts, tokens], checked to leave room for `more` tokens each."""
    rows = np.asarray(ids.numpy(force=True) if hasattr(ids, "numpy") else ids)
    if rows.dtype.kind not in "iu" or rows.ndim not in (1, 2) or not rows.size:
        raise Error(
            f"Give token ids of shape [texts, tokens], as tokenizer(text, return_tensors='pt').input_ids, not "
            f"{rows.dtype} of shape {list(rows.shape)}."
        )
    if rows.min() < 0 or rows.max() >= decoder.vocabulary:
        raise Error(f"Token ids go from 0 to {decoder.vocabulary - 1:,} in this model. Use its own tokenizer.")
    if (count := rows.shape[-1]) + more > decoder.context:
        asked = f"{count:,} tokens" + f" and {more:,} new ones" * bool(more)
        raise Error(
            f"{asked} go past the build's context of {decoder.context:,}. "
            "Shorten the text, or compile with a larger context=."
        )
    return np.atleast_2d(rows).astype(np.int64)


def read(runner: Runner, tokens: np.ndarray, chunk: int, start: int = 0) -> np.ndarray:
    """The logits after the last token. What the cache holds from `start` on is overwritten."""
    for first in range(0, len(tokens), chunk):
        [logits] = runner([tokens[None, first : first + chunk].copy(), np.array([start + first], np.int64)])
    return logits[0, 0]


def read_each(runner: Runner, tokens: np.ndarray, start: int = 0) -> np.ndarray:
    """The logits after every token, which takes a call for each."""
    return np.stack([read(runner, token[None], 1, place) for place, token in enumerate(tokens, start)])


def generate(runner: Runner, decoder: Decoder, ids: Any, most: int) -> np.ndarray:
    """Each prompt and its greedy continuation. One that ends before the others is padded."""
    if type(most) is not int or most < 1:
        raise Error(f"max_new_tokens must be a whole number from 1 on, not {most!r:.80}.")
    prompts = token_rows(ids, decoder, most)
    endings = [list(itertools.islice(_continuation(runner, decoder, prompt), most)) for prompt in prompts]
    longest = max(map(len, endings))
    return np.concatenate([prompts, [each + [decoder.pad_id] * (longest - len(each)) for each in endings]], 1)


def _continuation(runner: Runner, decoder: Decoder, tokens: np.ndarray) -> Iterator[int]:
    start, token = 0, None
    while token not in decoder.eos_ids:
        yield (token := int(read(runner, tokens, decoder.chunk, start).argmax()))
        start, tokens = start + len(tokens), np.array([token], np.int64)
