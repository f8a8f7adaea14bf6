"""A Hugging Face decoder as a function of some tokens and the place of the first.

Its attention is plainly causal among the tokens of one call, which is right for a text that starts there. So every step
can treat it as any other model, and only the back end gives it a cache.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgequant._build.manifest import Decoder
from edgequant._data.models import evaluating
from edgequant._errors import Error, needs_extra
from edgequant._torch import hugging_face_attention

_ATTENTION = "edgequant"
_CHUNK = 128  # Memory is planned for so many tokens at a time.
_TRIAL_TOKENS = 12
_WITHOUT = "Leave out context=, and the file will read its whole text in each call."


def decoder_of(model: Any, context: int) -> Decoder:
    with needs_extra("transformers", "context="):
        from transformers import GenerationMixin
    if not isinstance(model, GenerationMixin) or model.config.is_encoder_decoder:  # type: ignore[attr-defined]
        raise Error(
            f"context= is for a Hugging Face decoder with its head, as AutoModelForCausalLM gives, and the model is "
            f"{type(model).__name__}."
        )
    config, generation = model.config.get_text_config(), model.generation_config  # type: ignore[attr-defined]
    if context > (most := getattr(config, "max_position_embeddings", context)):
        raise Error(f"The model has positions for {most:,} tokens, so context cannot be {context:,}.")
    ends = generation.eos_token_id
    ends = () if ends is None else (ends,) if isinstance(ends, int) else tuple(ends)
    pad = next(each for each in (generation.pad_token_id, *ends, 0) if each is not None)
    vocabulary = model.get_input_embeddings().num_embeddings  # type: ignore[attr-defined]
    return Decoder(context, min(context, _CHUNK), vocabulary, generation.bos_token_id, ends, pad)


def from_any_place(model: Any, decoder: Decoder) -> nn.Module:
    """The same modules under the same names. It is checked to give the model's own logits through a cache."""
    with evaluating(model):
        _require_cacheable(model, decoder)
    return _with_attention(model, lambda _, *operands, **options: _attend(0, decoder, *operands, **options))


def _with_attention(model: Any, attention: Callable[..., Any]) -> nn.Module:
    from transformers import AttentionInterface

    own = type(model)

    def forward(self: Any, input_ids: Tensor, start_pos: Tensor) -> dict[str, Tensor]:
        AttentionInterface.register(_ATTENTION, attention)
        places = start_pos + torch.arange(input_ids.shape[1], device=input_ids.device)
        with hugging_face_attention(self.config, _ATTENTION):
            result = own.forward(
                self, input_ids=input_ids, position_ids=places[None], use_cache=False, return_dict=True
            )
        return {"logits": result.logits}

    twin = copy.copy(model)
    twin.__class__ = type(own.__name__, (own,), {"forward": forward, "__module__": own.__module__})
    return twin


def _attend(
    start: int, decoder: Decoder, query: Tensor, key: Tensor, value: Tensor, _: Any, **options: Any
) -> tuple[Tensor, None]:
    if (window := options.get("sliding_window") or decoder.context) < decoder.context:
        raise Error(f"The model attends to a sliding window of {window:,} tokens. Give a context of at most that.")
    if options.get("softcap") or options.get("s_aux") is not None:
        raise Error(f"The model caps its attention's scores or adds a sink, which the cache cannot. {_WITHOUT}")
    mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(start) if start else None
    result = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=not start, scale=options.get("scaling"), enable_gqa=True
    )
    return result.transpose(1, 2), None


def _require_cacheable(model: Any, decoder: Decoder) -> None:
    """Tokens may meet only in attention, and that must be of the usual kind."""
    held: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def cached(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        if layer in held:
            key, value = (torch.cat(pair, 2) for pair in zip(held[layer], (key, value), strict=True))
        held[layer] = key, value
        return _attend(key.shape[2] - query.shape[2], decoder, query, key, value, mask, **options)

    count, generator = min(decoder.context, _TRIAL_TOKENS), torch.Generator().manual_seed(0)
    ids, twin = torch.randint(decoder.vocabulary, (1, count), generator=generator), _with_attention(model, cached)
    exact, fault = model(input_ids=ids, use_cache=False, return_dict=True).logits, "it gives other logits"
    try:
        chunks = (0, count // 2), (count // 2, count)
        got = torch.cat([twin(ids[:, start:stop], torch.tensor([start]))["logits"] for start, stop in chunks], 1)
        if (got - exact).norm() <= 1e-4 * exact.norm():
            return
    except (TypeError, ValueError, KeyError, RuntimeError) as error:
        fault = str(error).splitlines()[0]
    raise Error(
        f"{type(model).__name__} cannot run with a cache of keys and values alone: {fault}. Its tokens must meet only "
        f"in causal attention, as in Llama and GPT-2. {_WITHOUT}"
    )
