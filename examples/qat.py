"""Fine-tune a model with 2-bit weights in the loop, then deploy it. Run: python examples/qat.py"""

import torch
from torch import nn

import edgequant as eq

torch.manual_seed(0)
PATTERNS = torch.randn(10, 1, 8, 8)


def batch(size):
    """Stands in for your data: one of ten patterns, under noise."""
    labels = torch.randint(10, (size,))
    return PATTERNS[labels] + torch.randn(size, 1, 8, 8), labels


def train(model, steps, lr):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for _ in range(steps):
        images, labels = batch(64)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


def accuracy(build, images, labels):
    answers = torch.cat([build(image[None]).argmax(1) for image in images])
    return float((answers == labels).float().mean())


model = nn.Sequential(nn.Conv2d(1, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 10))
train(model, steps=200, lr=1e-2)
example, held_out = (batch(1)[0],), batch(1000)

config = eq.get_symmetric_quantization_config(is_qat=True, weight_qmin=-1, weight_qmax=1)
quantizer = eq.NeutronQuantizer().set_global(config)
prepared = eq.prepare(eq.trace(model, example, is_qat=True), quantizer, is_qat=True)

prepared.eval()(batch(256)[0])  # Sets the first ranges.
before = accuracy(eq.lower(eq.convert(prepared), example, "neutron"), *held_out)

train(prepared.train(), steps=150, lr=1e-3)  # A tenth of the first rate: at the full one, weights flip back and forth.
build = eq.lower(eq.convert(prepared), example, "neutron")
after = accuracy(build, *held_out)

build.save("out/qat")
print(f"Accuracy of the file in LiteRT: {before:.1%} before fine-tuning, {after:.1%} after.")
