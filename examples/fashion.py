"""What the JAX, Keras and MXNet examples share: Fashion-MNIST, options and trouble to rehearse."""

import argparse
import gzip
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import atoll

BATCH = 64
Images = tuple[np.ndarray, np.ndarray]


def options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of Fashion-MNIST's four .gz files")
    add("--strategy", choices=["diloco", "gossip", "data-parallel"], default="diloco")
    add("--steps", type=int, default=1000)
    add("--checkpoint", type=Path, help="a folder to save to and resume from")
    add("--kill", type=int, metavar="STEP", help="the peer in slot 1 dies at this step")
    add("--faulty", action="store_true", help="the peer in slot 1 sends its update times -10")
    add("--zeno", action="store_true", help="defend the run with Zeno")
    return parser.parse_args()


def load(folder: Path, part: str) -> Images:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28 * 28)
    return images, read(f"{part}-labels-idx1-ubyte.gz", 8).astype(np.int32)


def scaled(images: np.ndarray) -> np.ndarray:
    return images / np.float32(255)


def split(images: Images) -> tuple[Images, Images]:
    """To train on, and for Zeno to score on."""
    x, y = images
    return (x[2000:], y[2000:]), (x[:2000], y[:2000])


def batches(images: Images, slot: int = 0, slots: int = 1, size: int = BATCH) -> Iterator[Images]:
    x, y = (array[slot::slots] for array in images)
    random = np.random.default_rng(slot)
    while True:
        chosen = random.integers(len(y), size=size)
        yield scaled(x[chosen]), y[chosen]


def fault(arguments: argparse.Namespace, slot: int) -> atoll.faults.Fault | None:
    return atoll.faults.SignFlip(10) if arguments.faulty and slot == 1 else None


def die_if_due(arguments: argparse.Namespace, slot: int, step: int) -> None:
    if (slot, step) == (1, arguments.kill):
        os.kill(os.getpid(), signal.SIGKILL)


def report(run: atoll.run.Run, accuracy: float) -> None:
    last = run.last_round
    assert last is not None
    print(
        f"test accuracy {accuracy:.1%}, model {run.fingerprint}, "
        f"from {last.contributors} without {list(last.rejected)}"
    )
