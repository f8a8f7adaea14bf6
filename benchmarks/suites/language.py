"""Transformers for `xnnpack`, on the start of WikiText-2's test set (Merity et al.).

The first half of the text calibrates and the second half evaluates. edgequant's figures are those of its `.pte` in
ExecuTorch's runtime. torchao's round-to-nearest is simulated in PyTorch, with the same bits and groups in the same
layers, the embedding among them. SmolLM2's file is for one length.
"""

import json
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import edgequant as eq
from benchmarks import manifest, text
from benchmarks.case import Case
from benchmarks.job import Job
from benchmarks.results import Row
from benchmarks.runners import Runner
from benchmarks.text import CALIBRATION, EVALUATION, MINILM, SMOLLM2, WINDOW, WINDOWS
from benchmarks.tools.edgequant import late_imports

WORKLOADS = ("minilm", "smollm2-peers", "smollm2-fast", "smollm2-default")
EFFORTS = ("fast", "default")
BATCH, LENGTHS = 4, (8, 16, 32, 64, 128)
GROUP = 32


def run(case: Case) -> Iterator[Row]:
    return _minilm(case) if case.name == "minilm" else _smollm2(case)


def build(job: Job, effort: str) -> None:
    if job.name == "minilm":
        model, tokenizer = text.load(MINILM, "AutoModel")
        batches = _batches(tokenizer, text.sentences(job.data, CALIBRATION), max_length=max(LENGTHS), padding=True)
        axes = {0: Dim("batch", max=BATCH), 1: Dim("length", max=max(LENGTHS))}
        options = {"precision": "dynamic", "dynamic_shapes": dict.fromkeys(batches[0], axes)}
    else:
        model, tokenizer = text.load(SMOLLM2, "AutoModelForCausalLM")
        batches = [{"input_ids": window} for window in text.windows(tokenizer, job.data, CALIBRATION)]
        options = {"precision": "8da4w", "group_size": GROUP}
    with job.measured(*late_imports("xnnpack")):
        result = eq.compile(model, batches, "xnnpack", effort=effort, **options)
        result.save(job.folder)
    (job.folder / "figures.json").write_text(json.dumps(result.report.to_dict()))


def _built(case: Case, effort: str) -> tuple[Callable[..., torch.Tensor], dict]:
    """The file's first output as a function of its inputs, and what it cost."""
    built = case.build(f"{__name__}:build", effort=effort)
    runner = Runner(built.folder, "pte")

    def first_output(**inputs: torch.Tensor) -> torch.Tensor:
        arrays = [inputs[port["name"]].contiguous().numpy() for port in runner.manifest["inputs"]]
        return torch.from_numpy(runner.invoke(arrays)[0])

    return first_output, {"File MiB": manifest.file(built.folder, "pte").stat().st_size / 2**20} | built.cost


@torch.no_grad()
def _minilm(case: Case) -> Iterator[Row]:
    model, tokenizer = text.load(MINILM, "AutoModel")
    sentences = text.sentences(case.data, EVALUATION)
    inputs = {length: _batches(tokenizer, sentences, max_length=length, padding="max_length") for length in LENGTHS}

    def embeddings(states: Callable[..., torch.Tensor], length: int) -> torch.Tensor:
        """The sum over each sentence's tokens, which points the way that their mean does."""
        return torch.cat([(states(**batch) * batch["attention_mask"][..., None]).sum(1) for batch in inputs[length]])

    exact = {length: embeddings(lambda **batch: model(**batch).last_hidden_state, length) for length in LENGTHS}
    for effort in EFFORTS:
        states, cost = _built(case, effort)
        cosines = {length: F.cosine_similarity(exact[length], embeddings(states, length)) for length in LENGTHS}
        means = {f"{length} tokens": f"{values.mean():.5f}" for length, values in cosines.items()}
        yield "MiniLM, dynamic: mean cosine to the float embedding, from one file", {"Effort": effort} | means | cost


@torch.no_grad()
def _smollm2(case: Case) -> Iterator[Row]:
    model, tokenizer = text.load(SMOLLM2, "AutoModelForCausalLM")
    windows = text.windows(tokenizer, case.data, EVALUATION)
    title = f"SmolLM2-135M, 8da4w: perplexity on {WINDOWS} windows of {WINDOW} tokens"

    def perplexity(logits: Callable[..., torch.Tensor]) -> dict:
        losses = [F.cross_entropy(logits(input_ids=window)[0, :-1], window[0, 1:]) for window in windows]
        return {"Perplexity": f"{math.exp(sum(losses) / len(losses)):.2f}"}

    def in_pytorch(input_ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids, use_cache=False).logits

    if (effort := case.name.partition("-")[2]) in EFFORTS:
        logits, cost = _built(case, effort)
        yield title, {"Tool": f"edgequant, {effort}"} | perplexity(logits) | cost
        return
    size = {"File MiB": sum(parameter.nbytes for parameter in model.parameters()) / 2**20}
    yield title, {"Tool": "float32 (the weights' size)"} | perplexity(in_pytorch) | size
    _round_to_nearest(model)
    yield title, {"Tool": "torchao, round-to-nearest"} | perplexity(in_pytorch)


def _round_to_nearest(model: nn.Module) -> None:
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, IntxWeightOnlyConfig, PerGroup, quantize_

    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.clone())  # It is tied to the embedding, which is quantized another way.
    quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(GROUP)))
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(GROUP)), lambda part, _: isinstance(part, nn.Embedding))


def _batches(tokenizer: Callable, sentences: list[str], **options: object) -> list[dict]:
    groups = (sentences[start : start + BATCH] for start in range(0, len(sentences), BATCH))
    options |= {"truncation": True, "return_token_type_ids": False, "return_tensors": "pt"}
    return [dict(tokenizer(group, **options)) for group in groups]
