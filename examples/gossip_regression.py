"""Least squares and logistic regression with each method of gossip, on data that differs by peer.

    python examples/gossip_regression.py --out gossip-regression.png

Eight peers on a ring take full gradient steps at a constant rate. It needs Matplotlib.
"""

import argparse
from pathlib import Path
from typing import Any, get_args

import numpy as np
from matplotlib.figure import Figure

import atoll
from atoll.gossip import Method

PEERS, ROWS, FEATURES, RATE, RIDGE = 8, 50, 10, 0.1, 0.1


class Problem:
    def __init__(self, logistic: bool) -> None:
        random = np.random.default_rng(0)
        self.logistic = logistic
        self.x = random.normal(size=(PEERS, ROWS, FEATURES))
        truths = random.normal(size=FEATURES) + random.normal(size=(PEERS, FEATURES))
        self.y = np.einsum("prf,pf->pr", self.x, truths)
        if logistic:
            self.y = (self.y > 0).astype(float)
        self.optimum = np.zeros(FEATURES)
        for _ in range(500):
            self.optimum -= 0.1 * sum(self.gradient(k, self.optimum) for k in range(PEERS))

    def gradient(self, slot: int, weights: np.ndarray) -> np.ndarray:
        guess = self.x[slot] @ weights
        if self.logistic:
            guess = 1 / (1 + np.exp(-guess))
        gradient: np.ndarray = self.x[slot].T @ (guess - self.y[slot]) / ROWS + RIDGE * weights
        return gradient


def solve(problem: Problem, method: Method, steps: int) -> np.ndarray:
    """The peers' mean distance from the optimum after each step, as a share of the first."""
    options: dict[str, Any] = {"sync_every": 5, "outer_warmup": 0} if method == "diloco" else {}

    def peer(group: atoll.Group) -> list[float]:
        distances = []
        ring = atoll.topology.ring()
        with atoll.Gossip(np.zeros(FEATURES), topology=ring, method=method, **options) as run:
            for _ in run.steps(steps):
                run.step(run.params - RATE * problem.gradient(run.slot, run.params))
                distances.append(float(np.linalg.norm(run.params - problem.optimum)))
                if method == "push-sum":  # Threads on a few cores would step in long bursts.
                    group.barrier()
        return distances

    curve: np.ndarray = np.mean(atoll.spawn(peer, PEERS), 0) / np.linalg.norm(problem.optimum)
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gossip-regression.png"))
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, title in zip(panels, ["Least squares", "Logistic regression"], strict=True):
        problem = Problem(logistic=title != "Least squares")
        for method in get_args(Method):
            curve = solve(problem, method, args.steps)
            print(f"{title}, {method}: {curve[-1]:.1e}")
            axes.semilogy(curve, label=method, linewidth=1)
        axes.set(title=title, xlabel="Step")
    panels[0].set(ylabel="Distance from the optimum")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside right center", frameon=False)
    figure.savefig(args.out, dpi=80)


if __name__ == "__main__":
    main()
