"""Whether real architectures compile to a fully integer TFLite file that verifies, at `effort="fast"` for `litert`.

The vision models are untrained, with batch-norm statistics taken from 16 photos of 128 x 128 pixels. Such networks
amplify any noise, so they show structure and say nothing of accuracy. MiniLM is trained, and runs at a16w8.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn

import edgequant as eq
from benchmarks import manifest, measures, text
from benchmarks.case import Case
from benchmarks.job import Job
from benchmarks.results import Row
from benchmarks.tools.edgequant import late_imports
from benchmarks.workloads import IMAGENET, photos

TORCHVISION = [
    "mobilenet_v2",
    "mobilenet_v3_large",
    "efficientnet_b0",
    "mnasnet0_5",
    "shufflenet_v2_x0_5",
    "squeezenet1_1",
    "regnet_y_400mf",
    "resnext50_32x4d",
    "densenet121",
    "googlenet",
    "swin_t",
    "lraspp_mobilenet_v3_large",
    "ssdlite320_mobilenet_v3_large",
]
TIMM = [
    "mobilenetv4_conv_small",
    "tf_efficientnetv2_b0",
    "regnetx_002",
    "ghostnet_100",
    "repvgg_a0",
    "mixnet_s",
    "convnext_atto",
    "vit_tiny_patch16_224",
    "mobilevit_xxs",
]
DEPTHS = (20, 200)
WORKLOADS = (*TORCHVISION, *TIMM, "minilm_integer", "depth")
SIZE, PHOTOS, TOKENS = 128, 16, 32


def run(case: Case) -> Iterator[Row]:
    if case.name == "depth":
        for blocks in DEPTHS:
            yield (
                "Time against depth",
                {"Residual blocks": blocks} | case.build(f"{__name__}:build", blocks=blocks).cost,
            )
        return
    built = case.build(f"{__name__}:build")
    report = eq.load(built.folder).report
    contents = measures.tflite_contents(manifest.file(built.folder, "tflite"))
    columns = {"Operators": sum(report.operators.values()), "Tensors verified": report.checks[0].tensors}
    columns |= {name: contents[name] for name in ("Float tensors", "TRANSPOSE", "XNNPACK partitions")}
    yield "Architectures", columns | {"CPU seconds": built.cost["CPU seconds"]}
    if case.name == "minilm_integer":
        model, inputs = _minilm(case, text.EVALUATION)
        with torch.no_grad():
            cosine = F.cosine_similarity(model(*inputs), eq.load(built.folder)(*inputs)).mean()
        yield f"MiniLM in integers, {TOKENS} tokens", {"Mean cosine to float": f"{cosine:.4f}"}


def build(job: Job, blocks: int | None = None) -> None:
    torch.manual_seed(0)
    precision = "a8w8"
    if blocks:
        model, data = nn.Sequential(*(_Block() for _ in range(blocks))).eval(), torch.randn(PHOTOS, 8, 16, 16)
    elif job.name == "minilm_integer":
        (model, inputs), precision = _minilm(job, text.CALIBRATION), "a16w8"
        data = [inputs]
    else:
        data = photos(job.data / "imagenet/calibration", IMAGENET, SIZE, labelled=False).inputs[:PHOTOS]
        model = _with_statistics(_vision_model(job.name), data)
    with job.measured(*late_imports("litert")):
        result = eq.compile(model, data, "litert", precision=precision, effort="fast")
        result.save(job.folder)


def _vision_model(name: str) -> nn.Module:
    import timm
    import torchvision

    if name in TIMM:
        return timm.create_model(name, **({"img_size": SIZE} if name.startswith("vit") else {}))
    if name.startswith(("lraspp", "ssdlite")):
        model = torchvision.models.get_model(name, weights_backbone=None)
        return _BackboneAndHead(model) if name.startswith("ssdlite") else model
    return torchvision.models.get_model(name, **({"init_weights": True} if name == "googlenet" else {}))


def _with_statistics(model: nn.Module, images: torch.Tensor) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(images)
    return model.eval()


def _minilm(place: Case | Job, half: int) -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    encoder, tokenizer = text.load(text.MINILM, "AutoModel")
    sentences = text.sentences(place.data, half)
    tokens = tokenizer(sentences, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt")
    return _MeanPooled(encoder).eval(), (tokens.input_ids, tokens.attention_mask)


class _MeanPooled(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        seen = attention_mask[..., None].float()
        return (self.encoder(input_ids, attention_mask).last_hidden_state * seen).sum(1) / seen.sum(1)


class _BackboneAndHead(nn.Module):
    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.head(list(self.backbone(image).values()))


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x)
