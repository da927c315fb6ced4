"""Checks the command line of `atoll demo`, then runs train.py under `atoll launch`."""

import argparse
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from atoll.demo.kill import run_and_kill
from atoll.demo.options import STRATEGIES, add_fault_options, at_least, check_defense


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="atoll demo",
        description="Train a small byte-level transformer on peers on this machine.",
        epilog=f"The training script is yours to copy: {Path(__file__).with_name('train.py')}",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--peers",
        type=at_least(1),
        default=4,
        metavar="N",
        help="peers to start; 1 is a plain training loop, to compare with (default: 4)",
    )
    add(
        "--strategy",
        choices=STRATEGIES,
        default="diloco",
        help="sync the model every 50 steps, or the gradients in every step, or the model with one "
        "neighbor in every step (default: diloco)",
    )
    add(
        "--data",
        type=Path,
        metavar="PATH",
        help="a text file or folder (default: the Python standard library's source)",
    )
    add(
        "--steps",
        type=at_least(1),
        metavar="N",
        help="optimizer steps on each peer (default: about two minutes' worth on 2 cores)",
    )
    add(
        "--out",
        type=Path,
        default=Path("atoll-demo"),
        metavar="DIR",
        help="where model.safetensors and summary.json go (default: atoll-demo)",
    )
    add(
        "--kill",
        type=at_least(0),
        default=0,
        metavar="K",
        help="send SIGKILL to K peers in mid-run; the rest finish (default: 0)",
    )
    add_fault_options(parser)
    return parser


def find_program() -> str:
    program = shutil.which("atoll", path=sysconfig.get_path("scripts")) or shutil.which("atoll")
    if program is None:
        sys.exit("atoll demo: the atoll program is neither beside this Python nor on PATH")
    return program


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    check_defense(parser, args)
    if args.kill >= args.peers:
        parser.error(f"--kill {args.kill} would leave none of the {args.peers} peers to finish")
    if args.faulty >= args.peers:
        parser.error(f"--faulty {args.faulty} would leave none of the {args.peers} peers honest")
    if not args.faulty and args.fault != parser.get_default("fault"):
        parser.error("--fault has no effect without --faulty")
    if args.kill and args.steps == 1:
        parser.error("--kill needs --steps 2 or more, to strike in mid-run")
    if args.data is not None and not args.data.exists():
        parser.error(f"--data {args.data}: no such file or folder")
    if args.data is not None and not (args.data.is_file() or args.data.is_dir()):
        parser.error(f"--data {args.data}: every peer reads it, so it must be a file or a folder")

    # PyTorch is optional and takes seconds to import, so the checks above come first.
    try:
        from atoll.demo import train
    except ImportError as error:
        sys.exit(f"atoll demo: {error}. The demo needs: pip install 'atoll[torch]'")

    source = args.data or "the Python standard library's source"
    try:
        passages = len(train.load_passages(args.data)[0])
    except (OSError, ValueError) as error:
        parser.error(f"--data {source}: {error}")
    if passages < args.peers:
        parser.error(f"--data {source}: too little text to share among {args.peers} peers")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=args.out).close()
    except OSError as error:
        parser.error(f"--out {args.out}: cannot write into it: {error.strerror}")

    steps = args.steps or train.STEPS
    command = [find_program(), "launch", "-n", str(args.peers), train.__file__]
    command += [f"--steps={steps}", f"--out={args.out}", f"--strategy={args.strategy}"]
    command += [f"--faulty={args.faulty}", f"--fault={args.fault}", f"--defense={args.defense}"]
    if args.data is not None:
        command.append(f"--data={args.data}")
    if args.peers == 1 and args.strategy == "diloco":
        command.append("--baseline")
    print(f"Training on {source}: --peers {args.peers}, --steps {steps}", flush=True)
    if args.kill:
        return run_and_kill(command, peers=args.peers, kill=args.kill, at_step=steps // 3)
    os.execv(command[0], command)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
