"""What the report says of a decoder, from one window's logits at a time."""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F

from edgequant._report import OutputQuality

from .figures import pooled_interval, share_interval


class TextScore:
    """`hits` has, for each token that has a next one: whether the two agree, and whether each is right."""

    def __init__(self, windows: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> None:
        """From each window's token ids, the float model's logits and the file's."""
        powers, losses, hits = [], [], []
        for arrays in windows:
            ids, exact, got = (torch.from_numpy(array)[0] for array in arrays)
            powers.append([float(x.norm(dim=1).double().square().sum()) for x in (exact, exact - got)])
            losses.append(torch.stack([F.cross_entropy(x[:-1], ids[1:], reduction="none") for x in (exact, got)]))
            in_float, in_file = exact[:-1].argmax(1), got[:-1].argmax(1)
            hits.append(torch.stack([in_float == in_file, in_float == ids[1:], in_file == ids[1:]]))
        self._powers, self.hits = np.array(powers), torch.cat(hits, 1).numpy()
        self.float_perplexity, self.perplexity = (math.exp(min(x, 700)) for x in torch.cat(losses, 1).mean(1).tolist())

    def quality(self, name: str) -> OutputQuality:
        (figure, low, high), (agreement, least, most) = pooled_interval(self._powers), share_interval(self.hits[0])
        return OutputQuality(
            name,
            figure,
            agreement,
            sqnr_interval=(low, high),
            agreement_interval=(least, most),
            perplexity=self.perplexity,
            float_perplexity=self.float_perplexity,
        )
