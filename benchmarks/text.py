"""Language models, and the text that they are measured on: the start of WikiText-2's test set (Merity et al.).

The data folder holds it as text/wikitext2_test_head.txt. Its first half calibrates and its second half evaluates.
"""

import re
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

MINILM, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATION, EVALUATION = 0, 1
SENTENCES = 64
WINDOWS, WINDOW = 16, 256


def load(name: str, kind: str) -> tuple[nn.Module, Callable]:
    import transformers

    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def _half(data: Path, which: int) -> str:
    lines = (data / "text/wikitext2_test_head.txt").read_text().splitlines(keepends=True)
    middle = len(lines) // 2
    return "".join((lines[:middle], lines[middle:])[which])


def sentences(data: Path, which: int) -> list[str]:
    """Spread evenly over the half. Headings and fragments are left out."""
    found = [s.strip() for s in re.split(r"(?<= \.) |\n", _half(data, which)) if len(s) > 40 and "= " not in s]
    return found[:: len(found) // SENTENCES][:SENTENCES]


def windows(tokenizer: Callable, data: Path, which: int) -> list[torch.Tensor]:
    """Spread evenly over the half, each as a batch of one."""
    tokens = tokenizer(_half(data, which), return_tensors="pt", verbose=False).input_ids
    whole = tokens.split(WINDOW, 1)[:-1]
    return list(whole[:: len(whole) // WINDOWS][:WINDOWS])


def pieces(tokenizer: Callable, data: Path, which: int, count: int, length: int) -> torch.Tensor:
    """Spread evenly over the half, each between the tokens that start and end an encoder's text."""
    tokens = torch.tensor(tokenizer(_half(data, which), add_special_tokens=False, verbose=False).input_ids)
    whole = tokens.unfold(0, length - 2, length - 2)
    chosen = whole[:: max(len(whole) // count, 1)][:count]
    return F.pad(F.pad(chosen, (1, 0), value=tokenizer.cls_token_id), (0, 1), value=tokenizer.sep_token_id)
