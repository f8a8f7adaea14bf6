"""A decoder's cache of keys and values, in the form that ExecuTorch's text runner and its attention kernels take."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from edgequant._backends.executorch.clusters import store
from edgequant._backends.executorch.interface import Interface
from edgequant._backends.executorch.runtime import load_attention_kernels
from edgequant._build.manifest import Decoder
from edgequant._capture.edits import insert, substitute
from edgequant._capture.spelling import is_quantization
from edgequant._ops import arguments, shape_of
from edgequant._torch import aten

KERNELS = (
    "Attention and its cache run in ExecuTorch's kernels for language models, as in its own exports. "
    "Build the runtime with EXECUTORCH_BUILD_KERNELS_LLM."
)


def add_cache(graph: fx.Graph, decoder: Decoder) -> None:
    """Each attention writes its keys and values at their places, and reads all up to there."""
    load_attention_kernels()
    attentions = graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    start = insert(attentions[0], aten.item.default, graph.find_nodes(op="placeholder")[1])
    for node in attentions:
        query, key, value, *_, scale, _ = arguments(node)
        caches = (store(node, torch.zeros(1, decoder.context, *shape_of(x)[1::2])) for x in (key, value))
        substitute(node, insert(node, _attend, query, key, value, *caches, start, scale, like=node))


def answer_last_token(graph: fx.Graph) -> None:
    """The head is a fifth of a small model's work, and of a prompt only the last token's logits are wanted."""
    head: Any = graph.find_nodes(op="call_function", target=aten.linear.default)[-1]
    x = head.args[0]
    while is_quantization(x):
        x = x.args[0]
    readers = [user for user in x.users if user is head or is_quantization(user)]
    last = insert(min(readers), aten.slice.Tensor, x, 1, -1)
    for reader in readers:
        reader.replace_input_with(x, last)


def for_text_runner(interface: Interface, decoder: Decoder) -> Interface:
    """It takes `get_max_seq_len` tokens of a prompt at a time."""
    methods: dict[str, Any] = {
        "get_max_seq_len": decoder.chunk,
        "get_max_context_len": decoder.context,
        "get_vocab_size": decoder.vocabulary,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": True,
    }
    methods |= {} if decoder.bos_id is None else {"get_bos_id": decoder.bos_id}
    methods |= {"get_eos_ids": list(decoder.eos_ids)} if decoder.eos_ids else {}
    shape = 1, 1, interface.outputs[0].shape[-1]
    logits = replace(interface.outputs[0], model_shape=shape, shape=shape, dynamic_axes=())
    return replace(
        interface, outputs=(logits,), bounds=({1: decoder.chunk}, {}), constant_methods=methods, notes=(KERNELS,)
    )


def _attend(query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, start: int, scale: Any) -> Tensor:
    """Export traces through this. The kernels have tokens before heads."""
    query, key, value = (x.transpose(1, 2).contiguous() for x in (query, key, value))
    torch.ops.llama.update_cache(key, keys, start)
    torch.ops.llama.update_cache(value, values, start)
    return torch.ops.llama.custom_sdpa(query, keys, values, start, None, 0.0, True, scale).transpose(1, 2)
