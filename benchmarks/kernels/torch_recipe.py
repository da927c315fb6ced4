"""Times the PyTorch recipe for the two passes of a round on a GPU, on kernels_bench's 1b model."""

import statistics
from collections.abc import Callable

import torch

LAYERS, WIDTH = 18, 2048


def sizes() -> list[int]:
    d = WIDTH
    layer = [d, d, 3 * d * d, 3 * d, d * d, d, d, d, 4 * d * d, 4 * d, 4 * d * d, d]
    return [50257 * d, 1024 * d, d, d, *layer * LAYERS]


def median_ms(work: Callable[[], object]) -> float:
    times: list[float] = []
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[2:])


@torch.no_grad()
def time_recipe(codec: str, fused: bool) -> float:
    """Update, codec, finiteness check, outer step and write-back, on flat buffers."""
    parameters = [torch.randn(size, device="cuda") for size in sizes()]
    shared = torch.randn(sum(sizes()), device="cuda")
    shared.grad = update = torch.empty_like(shared)
    starts, updates = torch.split(shared, sizes()), torch.split(update, sizes())
    blocks = update.view(-1, 128)
    outer = torch.optim.SGD([shared], lr=0.7, momentum=0.9, nesterov=True, fused=fused or None)

    def one_round() -> None:
        for start, end, difference in zip(starts, parameters, updates, strict=True):
            torch.sub(start, end, out=difference)
        peaks = torch.linalg.vector_norm(blocks, float("inf"), dim=1, keepdim=True)
        assert peaks.isfinite().all()
        if codec == "int8":
            scales = peaks.clamp_(min=1e-30).div_(127)
            torch.mul(blocks.div_(scales).round_().to(torch.int8), scales, out=blocks)
        elif codec == "bf16":
            update.copy_(update.to(torch.bfloat16))
        outer.step()
        torch._foreach_copy_(parameters, starts)

    return median_ms(one_round)


def main() -> None:
    print(f"{sum(sizes())} parameters on {torch.cuda.get_device_name()}")
    for codec in ("int8", "bf16", "none"):
        default, fused = time_recipe(codec, False), time_recipe(codec, True)
        print(f"{codec:5} {default:.2f} ms, or {fused:.2f} ms with SGD(fused=True)")


if __name__ == "__main__":
    main()
