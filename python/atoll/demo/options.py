"""What the command lines of `atoll demo` and of its training script share."""

import argparse
from collections.abc import Callable

from atoll import faults

STRATEGIES = ["diloco", "data-parallel", "gossip"]


def at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"needs a whole number from {minimum}, not {text!r}")
        return int(text)

    return parse


def add_fault_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--faulty", type=at_least(0), default=0, metavar="K", help="make the last K peers faulty"
    )
    parser.add_argument(
        "--fault",
        choices=[*faults.KINDS, "label-flip"],
        default="sign-flip",
        metavar="KIND",
        help="what they do: %(choices)s (default: sign-flip)",
    )
    parser.add_argument(
        "--defense",
        choices=["mean", "median", "trimmed-mean", "krum", "geometric-median", "zeno"],
        default="mean",
        metavar="RULE",
        help="how updates are joined: %(choices)s (default: mean, which is no defense)",
    )


def check_defense(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.strategy == "gossip" and args.defense not in ("mean", "zeno"):
        parser.error(f"in gossip a peer has too few neighbors for {args.defense}; use zeno")
