"""Average consensus on each topology: python examples/consensus.py [--peers N] [--out DIR]

Every peer starts with its own random vector and averages it with its neighbors', step after step.
This draws the graphs in topologies.png, and how fast the peers come to agree in consensus.png.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

import atoll
from atoll import topology

STATIC = [
    topology.ring(),
    topology.ring(directed=True),
    topology.mesh(),
    topology.star(),
    topology.exponential(),
    topology.full(),
]
VARYING = [topology.one_peer(), topology.exponential(one_peer=True)]
STEPS = 200
AGREED = 1e-6


def errors_on(graph, group):
    """This peer's squared distance from the mean, before each step."""
    x = np.random.default_rng(group.slot).normal(size=1000)
    mean = group.allreduce(x, op="mean")
    errors = []
    for step in range(STEPS):
        errors.append(np.sum((x - mean) ** 2))
        x = group.neighbor_allreduce(x, graph, step=step)
    return errors


def save(figure, path):
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    image.quantize(64, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def draw_graph(axes, graph, n, step, title):
    angles = 2 * np.pi * np.arange(n) / n
    places = np.stack([np.sin(angles), np.cos(angles)], axis=1)
    if repr(graph) == "mesh()":
        columns = max(graph.in_neighbors(0, n))
        rows = np.linspace(0.5, -0.5, n // columns)
        places = np.array([(x, y) for y in rows for x in np.linspace(-1, 1, columns)])
    w = graph.matrix(n, step)
    for rank in range(n):
        for source in graph.in_neighbors(rank, n, step):
            style = "-" if w[source, rank] else "-|>"
            arrow = {"arrowstyle": style, "color": "0.3", "lw": 0.8, "shrinkA": 6, "shrinkB": 6}
            axes.annotate("", places[rank], places[source], arrowprops=arrow)
        axes.text(*places[rank], rank, ha="center", va="center", size=7, color="white")
    axes.scatter(*places.T, s=130)
    axes.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect=1)
    axes.set_title(title, size=8, loc="left")


def draw_graphs(path, n=6):
    figure = Figure((9, 5.2), layout="constrained")
    rows = figure.subplots(1 + len(VARYING), len(STATIC))
    for axes in rows.flat:
        axes.axis("off")
    for axes, graph in zip(rows[0], STATIC, strict=True):
        draw_graph(axes, graph, n, 0, graph)
    for row, graph in zip(rows[1:], VARYING, strict=True):
        for step in range(graph.period(n)):
            draw_graph(row[step], graph, n, step, f"{graph if step == 0 else ''}\nstep {step}")
    save(figure, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", type=int, choices=range(2, 65), default=12, metavar="N")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the pictures")
    options = parser.parse_args()
    n, graphs = options.peers, STATIC + VARYING

    squares = atoll.spawn(lambda group: [errors_on(graph, group) for graph in graphs], n)
    errors = np.sqrt(np.sum(squares, axis=0))
    errors /= errors[:, :1]

    figure = Figure((8, 3.8), layout="constrained")
    axes = figure.subplots()
    print(f"{'topology':28}{'spectral gap':>12}{f'steps to {AGREED:g}':>18}")
    for graph, curve in zip(graphs, errors, strict=True):
        steps = np.argmax(curve < AGREED) or f"over {STEPS}"
        print(f"{graph!r:28}{graph.spectral_gap(n):12.3f}{steps:>18}")
        axes.semilogy(curve, label=repr(graph))
    axes.set(xlim=(0, 60), ylim=(1e-17, 3), xlabel="Step", title=f"{n} peers")
    axes.set_ylabel("Distance from the mean")
    figure.legend(loc="outside right center", frameon=False)

    options.out.mkdir(parents=True, exist_ok=True)
    save(figure, options.out / "consensus.png")
    draw_graphs(options.out / "topologies.png")


if __name__ == "__main__":
    main()
