"""Times the plugins' kernels against PyTorch, torchvision and a plain copy.

    python -m benchmarks.kernels

Needs a GPU, torch and torchvision. Each side replays as a CUDA graph, except torchvision's NMS,
which synchronises and so cannot be captured. Each peer is timed in two forms, and the faster
counts. Results are compared before anything is timed.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np
import pycuda.driver as cuda
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import batched_nms

from detectd_plugins import Adder2d, DetectionOutput, Normalize, Plugin, ResizeNearest
from detectd_plugins.plugin import TensorType

BATCHES = (1, 64)
CLASSES, NMS, ROWS = 21, 0.45, 200
# Channels, filters, side and stride: ResNet-20's five 3x3 layers, and one of an SSD's.
ADDER_SHAPES = (
    (16, 16, 32, 1),
    (16, 32, 32, 2),
    (32, 32, 16, 1),
    (32, 64, 16, 2),
    (64, 64, 8, 1),
    (256, 256, 38, 1),
)


def elapsed(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000


def microseconds(work: Callable[[], object], capture: bool = True) -> float:
    """The median of several runs. Short work is repeated, so that the clock's cost vanishes."""
    work()
    once = elapsed(work)
    repeats = int(np.clip(5000 / once, 1, 50))

    def repeated() -> None:
        for _ in range(repeats):
            work()

    if capture:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            repeated()
    run = graph.replay if capture else repeated
    return statistics.median(elapsed(run) for _ in range(3 if once > 20_000 else 9)) / repeats


def bind(plugin: Plugin, *inputs: Tensor) -> Callable[[], list[Tensor]]:
    types = [TensorType(tuple(x.shape), np.dtype(str(x.dtype).split(".")[1])) for x in inputs]
    launcher = plugin.compile(types)
    outputs = [
        torch.empty(y.shape, dtype=getattr(torch, y.dtype.name)) for y in plugin.outputs(types)
    ]
    workspace = torch.empty(launcher.workspace, dtype=torch.uint8)

    def run() -> list[Tensor]:
        sources, targets = ([x.data_ptr() for x in tensors] for tensors in (inputs, outputs))
        stream = torch.cuda.current_stream().cuda_stream
        launcher.launch(sources, targets, workspace.data_ptr(), stream)
        return outputs

    return run


def ssd_outputs(batch: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Priors, offsets and logits like a trained SSD's: background, but for six objects an image."""
    centres, sizes = torch.rand(count, 2), torch.rand(count, 2) * 0.3 + 0.1
    logits = torch.randn(batch, count, CLASSES)
    logits[..., 0] += 7.5
    for image in logits:
        for place, label in zip(torch.rand(6, 2), torch.randint(1, CLASSES, (6,)), strict=True):
            nearest = (centres - place).norm(dim=1).argsort()[:60]
            image[nearest, label] += torch.linspace(10, 4, 60)
    priors = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
    return priors, torch.randn(batch, count, 4).half(), logits.half()


def torchvision_detect(
    priors: Tensor, loc: Tensor, logits: Tensor, threshold: float, together: bool
) -> list[Tensor]:
    """Each image's kept scores. Thresholds the whole batch first, and decodes only what passed."""
    table = logits.softmax(2, dtype=torch.float32)[..., 1:]
    images, rows, labels = (table > threshold).nonzero(as_tuple=True)
    scores, offsets, chosen = table[images, rows, labels], loc[images, rows].float(), priors[rows]
    centres = torch.addcmul(chosen[:, :2], offsets[:, :2], chosen[:, 2:], value=0.1)
    halves = (offsets[:, 2:] * 0.2).exp() * chosen[:, 2:] / 2
    boxes = torch.cat([centres - halves, centres + halves], 1)
    if len(loc) == 1:
        return [scores[batched_nms(boxes, scores, labels, NMS)[:ROWS]]]
    if together:
        kept = batched_nms(boxes, scores, images * CLASSES + labels, NMS).sort().values
        parts = scores[kept].split(images[kept].bincount(minlength=len(loc)).tolist())
        return [part if len(part) <= ROWS else part.topk(ROWS).values for part in parts]
    sizes = images.bincount(minlength=len(loc)).tolist()
    each = zip(boxes.split(sizes), scores.split(sizes), labels.split(sizes), strict=True)
    return [image[1][batched_nms(*image, NMS)[:ROWS]] for image in each]


def detection_output() -> Iterator[str]:
    yield "| DetectionOutput | batch | candidates an image | ours, µs | torchvision, µs | ratio |"
    for count, batch in product((1917, 8732), BATCHES):
        priors, loc, logits = ssd_outputs(batch, count)
        plugin = DetectionOutput(
            num_classes=CLASSES,
            priors=priors.cpu().numpy(),
            activation="softmax",
            nms_threshold=NMS,
            keep_top_k=ROWS,
        )
        centred = torch.cat([(priors[:, :2] + priors[:, 2:]) / 2, priors[:, 2:] - priors[:, :2]], 1)
        for threshold in (0.5, 0.01):
            ours = bind(plugin, loc, logits, torch.full((batch,), threshold))
            peer = partial(torchvision_detect, centred, loc, logits, threshold)
            total = torch.cat(peer(together=False)).sum()
            torch.testing.assert_close(ours()[0][..., 4].sum(), total, rtol=1e-3, atol=0)
            candidates = int((logits.float().softmax(2)[..., 1:] > threshold).sum()) // batch
            theirs = min(microseconds(partial(peer, form), capture=False) for form in (True, False))
            label = f"{count:,} priors, threshold {threshold} | {batch} | {candidates:,}"
            yield versus(label, microseconds(ours), theirs)


def torch_adder(x: Tensor, weights: Tensor, stride: int, by_views: bool) -> Tensor:
    """[N, pixels, filters]. It is not charged for the transpose that would make that NCHW."""
    if by_views:  # `functional.unfold` launches a kernel for each image
        windows = functional.pad(x, (1, 1, 1, 1)).unfold(2, 3, stride).unfold(3, 3, stride)
        columns = windows.permute(0, 2, 3, 1, 4, 5)
    else:
        columns = functional.unfold(x, 3, padding=1, stride=stride).transpose(1, 2)
    distances = torch.cdist(columns.reshape(-1, weights[0].numel()), weights.flatten(1), p=1)
    return distances.neg_().view(len(x), -1, len(weights))


def adder2d() -> Iterator[str]:
    yield "| Adder2d, 3x3, FP32 | batch | ours, µs | unfold and cdist, µs | ratio | eager, µs |"
    for (channels, filters, side, stride), batch in product(ADDER_SHAPES, BATCHES):
        x, weights = torch.randn(batch, channels, side, side), torch.randn(filters, channels, 3, 3)
        plugin = Adder2d(
            weights=weights.cpu().numpy(), nbFilters=filters, filterSize=3, stride=stride, padding=1
        )
        ours, peer = bind(plugin, x), partial(torch_adder, x, weights, stride)
        torch.testing.assert_close(ours()[0].flatten(2).mT, peer(True), rtol=1e-4, atol=0)
        theirs, form = min((microseconds(partial(peer, form)), form) for form in (True, False))
        eager = microseconds(partial(peer, form), capture=False)
        label = f"{channels} to {filters} channels, {side}x{side}, stride {stride} | {batch}"
        yield f"{versus(label, microseconds(ours), theirs)} {eager:,.0f} |"


def bandwidth() -> Iterator[str]:
    source, target = torch.zeros(2, 1 << 27)
    copies = (partial(target.copy_, source), partial(torch.neg, source, out=target))
    copy = 2 * source.nbytes / min(map(microseconds, copies))
    yield f"| Against a copy at {copy / 1e3:,.0f} GB/s | input | FP16 | FP32 |"
    normalize = partial(Normalize, scale=np.full(512, 20), channel_shared=False)
    plugins = {
        "Normalize": normalize(across_spatial=False),
        "Normalize, channels_last": normalize(across_spatial=False, channels_last=True),
        "Normalize, across_spatial": normalize(),
        "ResizeNearest by 2": ResizeNearest(scale=2),
        "ResizeNearest by 1.3": ResizeNearest(scale=1.3),
    }
    for (name, plugin), (batch, side) in product(plugins.items(), ((1, 304), (64, 38))):
        shape = (batch, side, side, 512) if "channels_last" in name else (batch, 512, side, side)
        shares = []
        for dtype in (torch.float16, torch.float32):
            ours = bind(plugin, x := torch.randn(shape, dtype=dtype))
            shares.append(f"{(x.nbytes + ours()[0].nbytes) / microseconds(ours) / copy:.0%}")
        yield f"| {name} | {'x'.join(map(str, shape))} | {' | '.join(shares)} |"


def versus(label: str, ours: float, theirs: float) -> str:
    return f"| {label} | {ours:,.1f} | {theirs:,.0f} | {theirs / ours:.1f} |"


def main() -> None:
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    cuda.init()
    cuda.Device(0).retain_primary_context().push()
    try:
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
        for table in (detection_output(), adder2d(), bandwidth()):
            header = next(table)
            print(f"\n{header}\n{'|---' * (header.count('|') - 1)}|")
            for row in table:
                print(row, flush=True)
    finally:
        cuda.Context.pop()


if __name__ == "__main__":
    main()
