"""ExecuTorch's own export of a Llama-like model, with its cache and its attention kernels, by its documented recipe."""

import json

import torch

from benchmarks import text
from benchmarks.job import Job

_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    **{f"self_attn.{role}_proj": f"attention.w{role}" for role in "qkvo"},
    **{f"mlp.{role}_proj": f"feed_forward.w{index}" for index, role in enumerate(("gate", "down", "up"), 1)},
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def build(job: Job, context: int, group: int) -> None:
    from executorch.examples.models.llama.export_llama_lib import export_llama
    from executorch.extension.llm.export.config.llm_config import LlmConfig

    config = LlmConfig()
    config.base.checkpoint, config.base.params = map(str, _checkpoint(job))
    config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
    config.quantization.qmode, config.quantization.group_size = "8da4w", group
    config.quantization.embedding_quantize = f"4,{group}"
    config.backend.xnnpack.enabled = config.backend.xnnpack.extended_ops = True
    config.export.max_context_length = context
    config.export.output_name = str(job.folder / "model.pte")
    with job.measured():
        export_llama(config)
    (job.folder / "weights.pth").unlink()


def _checkpoint(job: Job) -> tuple:
    """It takes a model of its own, with the weights under other names."""
    model, _ = text.load(text.SMOLLM2, "AutoModelForCausalLM")
    weights, sizes = model.state_dict(), model.config
    for old, new in _NAMES.items():
        weights = {name.replace(old, new): value for name, value in weights.items()}
    settings = {
        "dim": sizes.hidden_size,
        "hidden_dim": sizes.intermediate_size,
        "n_layers": sizes.num_hidden_layers,
        "n_heads": sizes.num_attention_heads,
        "n_kv_heads": sizes.num_key_value_heads,
        "vocab_size": sizes.vocab_size,
        "norm_eps": sizes.rms_norm_eps,
        "rope_theta": sizes.rope_parameters["rope_theta"],
        "use_hf_rope": True,
    }
    torch.save(weights, job.folder / "weights.pth")
    (job.folder / "params.json").write_text(json.dumps(settings))
    return job.folder / "weights.pth", job.folder / "params.json"
