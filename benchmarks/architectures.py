"""Real architectures with a few samples each, for structure and speed.

The vision models are untrained, with batch-norm statistics taken from 16 photos of 128 x 128 pixels. Such networks
amplify any noise, so they say nothing of accuracy. MiniLM is trained.
"""

from pathlib import Path

import torch
from torch import nn

from benchmarks import text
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
NAMES = (*TORCHVISION, *TIMM, "minilm")
SIZE, PHOTOS, TOKENS = 128, 16, 32


def load(name: str, data: Path) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    """The model, and the stacked samples for each of its inputs."""
    if name == "minilm":
        return minilm(data, text.CALIBRATION)
    torch.manual_seed(0)
    images = photos(data / "imagenet/calibration", IMAGENET, SIZE, labelled=False).inputs[:PHOTOS]
    return _with_statistics(_vision_model(name), images), (images,)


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


def minilm(data: Path, half: int) -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    encoder, tokenizer = text.load(text.MINILM, "AutoModel")
    sentences = text.sentences(data, half)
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
