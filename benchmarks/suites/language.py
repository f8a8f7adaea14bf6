"""Transformers for `xnnpack`, with dynamic shapes, on the start of WikiText-2's test set (Merity et al.).

The first half of the text calibrates and the second half evaluates. edgequant's figures are those of its `.pte` in
ExecuTorch's runtime. torchao's round-to-nearest is simulated in PyTorch, with the same bits and groups in the same
layers, the embedding among them. The data folder holds the text as text/wikitext2_test_head.txt.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import edgequant as eq
from benchmarks import manifest
from benchmarks.case import Case
from benchmarks.job import Job
from benchmarks.results import Row
from benchmarks.runners import Runner
from benchmarks.tools.edgequant import late_imports

WORKLOADS = ("minilm", "smollm2")
MINILM, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
EFFORTS = ("fast", "default")
CALIBRATION, EVALUATION = 0, 1
SENTENCES, BATCH, LENGTHS = 64, 4, (8, 16, 32, 64, 128)
WINDOWS, WINDOW, GROUP = 16, 256, 32


def run(case: Case) -> Iterator[Row]:
    return {"minilm": _minilm, "smollm2": _smollm2}[case.name](case)


def build(job: Job, effort: str) -> None:
    if job.name == "minilm":
        model, tokenizer = _load(MINILM, "AutoModel")
        batches = _batches(tokenizer, _sentences(job.data, CALIBRATION), max_length=max(LENGTHS), padding=True)
        axes = {0: Dim("batch", max=BATCH), 1: Dim("length", max=max(LENGTHS))}
        options = {"precision": "dynamic", "dynamic_shapes": dict.fromkeys(batches[0], axes)}
    else:
        model, tokenizer = _load(SMOLLM2, "AutoModelForCausalLM")
        batches = [{"input_ids": window} for window in _windows(tokenizer, job.data, CALIBRATION)]
        shapes = {"input_ids": {1: Dim("length", max=WINDOW)}}
        options = {"precision": "8da4w", "group_size": GROUP, "dynamic_shapes": shapes}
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
    model, tokenizer = _load(MINILM, "AutoModel")
    sentences = _sentences(case.data, EVALUATION)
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
    model, tokenizer = _load(SMOLLM2, "AutoModelForCausalLM")
    windows = _windows(tokenizer, case.data, EVALUATION)
    title = f"SmolLM2-135M, 8da4w: perplexity on {WINDOWS} windows of {WINDOW} tokens"

    def perplexity(logits: Callable[..., torch.Tensor]) -> dict:
        losses = [F.cross_entropy(logits(input_ids=window)[0, :-1], window[0, 1:]) for window in windows]
        return {"Perplexity": f"{math.exp(sum(losses) / len(losses)):.2f}"}

    def in_pytorch(input_ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids, use_cache=False).logits

    size = {"File MiB": sum(parameter.nbytes for parameter in model.parameters()) / 2**20}
    yield title, {"Tool": "float32 (the weights' size)"} | perplexity(in_pytorch) | size
    _round_to_nearest(model)
    yield title, {"Tool": "torchao, round-to-nearest"} | perplexity(in_pytorch)
    for effort in EFFORTS:
        logits, cost = _built(case, effort)
        yield title, {"Tool": f"edgequant, {effort}"} | perplexity(logits) | cost


def _round_to_nearest(model: nn.Module) -> None:
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, IntxWeightOnlyConfig, PerGroup, quantize_

    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.clone())  # It is tied to the embedding, which is quantized another way.
    quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(GROUP)))
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(GROUP)), lambda part, _: isinstance(part, nn.Embedding))


def _load(name: str, kind: str) -> tuple[nn.Module, Callable]:
    import transformers

    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def _half(data: Path, which: int) -> str:
    lines = (data / "text/wikitext2_test_head.txt").read_text().splitlines(keepends=True)
    middle = len(lines) // 2
    return "".join((lines[:middle], lines[middle:])[which])


def _sentences(data: Path, which: int) -> list[str]:
    """Spread evenly over the half. Headings and fragments are left out."""
    sentences = [s.strip() for s in re.split(r"(?<= \.) |\n", _half(data, which)) if len(s) > 40 and "= " not in s]
    return sentences[:: len(sentences) // SENTENCES][:SENTENCES]


def _batches(tokenizer: Callable, sentences: list[str], **options: object) -> list[dict]:
    groups = (sentences[start : start + BATCH] for start in range(0, len(sentences), BATCH))
    options |= {"truncation": True, "return_token_type_ids": False, "return_tensors": "pt"}
    return [dict(tokenizer(group, **options)) for group in groups]


def _windows(tokenizer: Callable, data: Path, which: int) -> list[torch.Tensor]:
    """Spread evenly over the half, each as a batch of one."""
    tokens = tokenizer(_half(data, which), return_tensors="pt", verbose=False).input_ids
    windows = tokens.split(WINDOW, 1)[:-1]
    return list(windows[:: len(windows) // WINDOWS][:WINDOWS])
