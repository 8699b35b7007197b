"""The workloads in plain PyTorch: the yardstick for step time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.torch_conformer import Conformer
from benchmarks.workloads import BINS, CLASSES, SYMBOLS, Step, Workload, label_count, recipe


def conv_unit(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, dilation: int = 1, groups: int = 1, relu: bool = True
) -> nn.Sequential:
    """A convolution, a BatchNorm and, with `relu`, a ReLU."""
    padding = dilation * (size // 2)
    layers = [nn.Conv2d(inputs, outputs, size, stride, padding, dilation, groups, bias=False), nn.BatchNorm2d(outputs)]
    if relu:
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers)


def separable(inputs: int, outputs: int, stride: int = 1, dilation: int = 1, relu: bool = True) -> nn.Sequential:
    """A depthwise 3x3 unit, and then a pointwise one."""
    depthwise = conv_unit(inputs, inputs, 3, stride, dilation, groups=inputs, relu=relu)
    return nn.Sequential(depthwise, conv_unit(inputs, outputs, relu=relu))


class DS2(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.conv = nn.Sequential(
            nn.Conv2d(1, 32, (41, 11), (2, 3), (20, 5), bias=False),
            nn.BatchNorm2d(32),
            nn.Hardtanh(0, 24),
            nn.Conv2d(32, 32, (21, 11), (2, 1), (10, 5), bias=False),
            nn.BatchNorm2d(32),
            nn.Hardtanh(0, 24),
        )
        self.rnn = nn.GRU(32 * 41, size, 3, bidirectional=True)
        self.out = nn.Linear(2 * size, SYMBOLS)

    def forward(self, x: Tensor) -> Tensor:
        features = self.conv(x).flatten(1, 2).permute(2, 0, 1)  # (frames, batch, channels * bins)
        hidden, _ = self.rnn(features)
        return self.out(hidden)


class XceptionBlock(nn.Module):
    def __init__(self, inputs: int, widths: Sequence[int], stride: int = 1) -> None:
        super().__init__()
        shapes = zip([inputs, *widths[:-1]], widths, (1, 1, stride), strict=True)
        self.units = nn.ModuleList(separable(*shape, relu=False) for shape in shapes)
        keeps_shape = inputs == widths[-1] and stride == 1
        self.skip = nn.Identity() if keeps_shape else conv_unit(inputs, widths[-1], 1, stride, relu=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The block's output, and that of its second unit."""
        inner = self.units[1](F.relu(self.units[0](F.relu(x))))
        return self.units[2](F.relu(inner)) + self.skip(x), inner


class Xception(nn.Module):
    widths = (256, 2048)

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv_unit(3, 32, 3, 2), conv_unit(32, 64, 3))
        plan = [(64, [128] * 3, 2), (128, [256] * 3, 2), (256, [728] * 3, 2)]
        plan += [*[(728, [728] * 3, 1)] * 16, (728, [728, 1024, 1024], 1)]
        self.blocks = nn.ModuleList(XceptionBlock(*shape) for shape in plan)
        self.exit = nn.Sequential(
            separable(1024, 1536, dilation=2), separable(1536, 1536, dilation=2), separable(1536, 2048, dilation=2)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.stem(x)
        for n, block in enumerate(self.blocks):
            x, inner = block(x)
            if n == 1:
                low = inner
        return low, self.exit(x)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.first = conv_unit(inputs, outputs, 3, stride, dilation, relu=False)
        self.second = conv_unit(outputs, outputs, 3, 1, dilation, relu=False)
        self.downsample = conv_unit(inputs, outputs, 1, stride, relu=False) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.downsample(x))


class ResNet18(nn.Module):
    widths = (64, 512)

    def __init__(self) -> None:
        super().__init__()
        self.stem = conv_unit(3, 64, 7, 2, relu=False)
        plan = (64, 64, 1, 1), (64, 128, 2, 1), (128, 256, 2, 1), (256, 512, 1, 2)
        self.layer1, *rest = (
            nn.Sequential(BasicBlock(inputs, outputs, stride, dilation), BasicBlock(outputs, outputs, 1, dilation))
            for inputs, outputs, stride, dilation in plan
        )
        self.rest = nn.Sequential(*rest)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        low = self.layer1(F.max_pool2d(F.relu(self.stem(x)), 3, 2, 1))
        return low, self.rest(low)


class DeepLab(nn.Module):
    def __init__(self, backbone: Xception | ResNet18, width: int = 256) -> None:
        super().__init__()
        low, top = backbone.widths
        self.backbone = backbone
        self.aspp = nn.ModuleList(
            [conv_unit(top, width), *[separable(top, width, dilation=dilation) for dilation in (6, 12, 18)]]
        )
        self.pool = conv_unit(top, width)
        self.project = conv_unit(5 * width, width)
        self.low = conv_unit(low, 48)
        self.decoder = nn.Sequential(
            separable(width + 48, width), separable(width, width), nn.Conv2d(width, CLASSES, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        low, top = self.backbone(x)
        pooled = self.pool(top.mean((2, 3), keepdim=True)).expand(-1, -1, *top.shape[2:])
        y = self.project(torch.cat([pooled, *[branch(top) for branch in self.aspp]], 1))
        y = torch.cat([F.interpolate(y, low.shape[2:], mode="bilinear"), self.low(low)], 1)
        return F.interpolate(self.decoder(y), x.shape[2:], mode="bilinear")


def torch_step(workload: Workload, platform: str, eager: bool = False) -> Step:
    """It gets channels last, cuDNN's autotuning, a fused optimiser and, unless `eager`, `torch.compile`."""
    device = "cuda" if platform == "gpu" else "cpu"
    half = workload.precision == "bfloat16"
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = half  # Keel's float32 is not rounded to TF32 either.
    torch.backends.cuda.matmul.allow_tf32 = half
    model, optimizer, x, criterion = _parts(workload, device)
    operations = _direct_operations(model, x)

    def loss() -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=half):
            return criterion(model(x))

    forward = loss if eager else torch.compile(loss)

    def run() -> list[float]:
        optimizer.zero_grad()
        value = forward()
        value.backward()
        optimizer.step()
        return [value.item()]

    def peak() -> int:
        return torch.cuda.max_memory_allocated() if device == "cuda" else 0

    return Step(run, sum(p.numel() for p in model.parameters()), peak, operations)


def _parts(workload: Workload, device: str) -> tuple[Any, torch.optim.Optimizer, Tensor, Callable[[Tensor], Tensor]]:
    """The workload's model, optimiser, random input and loss function."""
    batch = workload.batch
    size = workload.size
    model: Any
    if workload.model == "ds2":
        model = DS2(workload.width).to(device)
        x = torch.randn(batch, 1, BINS, size, device=device)
        model.conv.to(memory_format=torch.channels_last)
        return model, torch.optim.Adam(model.parameters(), fused=True), x, _ctc(workload, device)
    if workload.model == "conformer":
        config = recipe(workload)
        model = Conformer(config.model, config.features.mels, SYMBOLS)
        model.to(device, memory_format=torch.channels_last)
        x = torch.randn(batch, 1, size, config.features.mels, device=device)
        ctc = _ctc(workload, device)
        share = config.loss.inter_ctc
        adamw = torch.optim.AdamW(model.parameters(), fused=True)
        return model, adamw, x, lambda out: share * ctc(out[0]) + (1 - share) * ctc(out[1])
    model = DeepLab(ResNet18() if workload.model == "resnet18" else Xception())
    model.to(device, memory_format=torch.channels_last)
    x = torch.randn(batch, 3, size, size, device=device).to(memory_format=torch.channels_last)
    y = torch.randint(0, CLASSES, (batch, size, size), device=device)
    sgd = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True)
    return model, sgd, x, lambda out: F.cross_entropy(out, y, ignore_index=255)


def _ctc(workload: Workload, device: str) -> Callable[[Tensor], Tensor]:
    """The loss of (frames, batch, symbols) logits against random labels."""
    batch = workload.batch
    count = label_count(workload.size)
    labels = torch.randint(1, SYMBOLS, (batch, count), device=device)

    def loss(logits: Tensor) -> Tensor:
        lengths: Any = [len(logits)] * batch, [count] * batch
        return F.ctc_loss(logits.log_softmax(-1), labels, *lengths)

    return loss


def _direct_operations(model: nn.Module, x: Tensor) -> int:
    """Multiplications and additions in a step's products, computed directly: three times the forward pass's."""
    counts = []

    def count(layer: nn.Module, _: Any, output: Any) -> None:
        weights = sum(p.numel() for p in layer.parameters() if p.ndim > 1)
        output = output[0] if isinstance(layer, nn.GRU) else output
        counts.append(6 * weights * output.numel() // output.shape[1 if isinstance(layer, nn.Conv2d) else -1])

    hooks = [m.register_forward_hook(count) for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear | nn.GRU)]
    with torch.no_grad():
        model(x)
    for hook in hooks:
        hook.remove()
    return sum(counts)
