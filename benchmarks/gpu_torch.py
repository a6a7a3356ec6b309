"""PyTorch in fp16 with CUDA graphs on the shapes of ResNet-50 and BERT-base, from host arrays to host arrays.

Usage: gpu_torch.py BATCH SECONDS. It needs only PyTorch, and prints JSON.
"""

import json
import statistics
import sys
import time

import torch
from torch import nn


class Bottleneck(nn.Module):
    """Its batch norms are taken as folded into the convolutions, as they are on the other side."""

    def __init__(self, channels, inner, stride):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(channels, inner, 1), nn.ReLU()),
            *(nn.Conv2d(inner, inner, 3, stride, 1), nn.ReLU()),
            nn.Conv2d(inner, 4 * inner, 1),
        )
        self.skip = nn.Identity() if channels == 4 * inner else nn.Conv2d(channels, 4 * inner, 1, stride)

    def forward(self, x):
        return torch.relu(self.body(x) + self.skip(x))


def resnet50():
    layers, channels = [nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, 64 << stage, 2 if stage and not block else 1))
            channels = 256 << stage
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)


class BertBase(nn.Module):
    """With no attention mask, which spares it a little work."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(30522, 768), nn.LayerNorm(768))
        layer = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
        self.pool = nn.Linear(768, 768)

    def forward(self, ids):
        return torch.tanh(self.pool(self.encoder(self.embed(ids))[:, 0]))


@torch.no_grad()
def median_seconds(model, feed, seconds):
    host, on_gpu = feed.pin_memory(), feed.cuda()

    def forward():
        return model(on_gpu.half() if on_gpu.is_floating_point() else on_gpu).float()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # a capture needs its warm-up on a side stream
        for _ in range(3):
            forward()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = forward()
    times = []
    while sum(times) < seconds:
        start = time.perf_counter()
        on_gpu.copy_(host.copy_(feed), non_blocking=True)
        graph.replay()
        output.cpu()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    batch, seconds = int(sys.argv[1]), float(sys.argv[2])
    torch.backends.cudnn.benchmark = True
    results = {"version": torch.__version__}
    for name, build, feed in [
        ("resnet50", resnet50, torch.randn(batch, 3, 224, 224)),
        ("bert_base", BertBase, torch.randint(30522, (batch, 128))),
    ]:
        model = build().eval().half().cuda()
        results[name] = {
            "batch_1_ms": 1e3 * median_seconds(model, feed[:1], seconds),
            f"batch_{batch}_rows_per_second": batch / median_seconds(model, feed, seconds),
        }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
