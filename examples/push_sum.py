"""Asynchronous push-sum: peers find the mean of their values, and none ever waits for another.

    python examples/push_sum.py --plot push-sum.png

Each peer is a thread that pushes to its neighbors on a directed graph, with a random delay before
each step. One is five times as slow as the rest. `--plot` needs Matplotlib.
"""

import argparse
import random
import time
from pathlib import Path

import atoll

MEAN_DELAY = 0.004  # In seconds.
TOLERANCE = 1e-10

History = list[tuple[float, float]]


def find_mean(group: atoll.Group) -> History:
    """Gives the time and the estimate of each step."""
    estimate = float(group.rank)
    delay = MEAN_DELAY * (5 if group.rank == 0 else 1)
    history = [(0.0, estimate)]
    with group.window(estimate, atoll.topology.exponential(), zero=True) as window:
        start = time.monotonic()
        # To know when to stop, peers compare estimates in the background.
        poll = group.allgather_async(estimate)
        while True:
            time.sleep(random.expovariate(1 / delay))
            estimate = window.push_sum(estimate)
            history.append((time.monotonic() - start, estimate))
            if poll.done():
                if max(poll.wait()) - min(poll.wait()) < TOLERANCE:
                    return history
                poll = group.allgather_async(estimate)


def plot(histories: list[History], mean: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.8), layout="constrained")
    values, errors = figure.subplots(1, 2)
    for rank, history in enumerate(histories):
        times = [1e3 * seconds for seconds, _ in history]
        style = {"where": "post", "linewidth": 2 if rank == 0 else 0.8}
        values.step(times, [estimate for _, estimate in history], **style)
        errors.step(times, [abs(estimate - mean) for _, estimate in history], **style)
    values.set(xlabel="milliseconds", ylabel="estimate", xlim=(0, times[-1] / 5))
    values.legend(["the slow peer"])
    errors.set(xlabel="milliseconds", ylabel="distance from the true mean", yscale="log")
    errors.set_ylim(bottom=TOLERANCE / 10)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--peers", type=int, default=8)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()

    histories = atoll.spawn(find_mean, arguments.peers)
    mean = (arguments.peers - 1) / 2
    print("steps by peer:", *(len(history) - 1 for history in histories))
    error = max(abs(history[-1][1] - mean) for history in histories)
    print(f"true mean {mean}, largest error {error:.1e}")
    if arguments.plot:
        plot(histories, mean, arguments.plot)


if __name__ == "__main__":
    main()
