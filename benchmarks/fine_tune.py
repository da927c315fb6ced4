"""Fine-tunes GPT-2 through the Trainer on two far-apart test hosts, and kills one on the way.

It needs root: python benchmarks/fine_tune.py --data FOLDER
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import atoll.transformers
from fleet import Event, Failure, Fleet, Reporter, hosts, serve

PEERS = ("survivor", "victim")
BITS_PER_SECOND, ROUND_TRIP = 100e6, 0.08
LENGTH, BATCH, HELD_OUT = 64, 2, 64
PATIENCE = 1800
PROMPT = "It is evident that"


def rows_of(data: Path, tokenizer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """From the middle of each file. The held-out rows follow those that are trained on."""
    files = sorted(path for path in data.rglob("*") if path.is_file()) if data.is_dir() else [data]
    trained, held_out = [], []
    for path in files:
        text = path.read_text(errors="replace")
        start = len(text) // 4
        tokens = tokenizer(text[start : start + 200_000], verbose=False).input_ids
        if len(tokens) >= 10 * LENGTH:
            rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
            trained.append(rows[: -(len(rows) // 10)])
            held_out.append(rows[-(len(rows) // 10) :])
    if not trained:
        sys.exit(f"{data} has too little text")
    spare = torch.cat(held_out)
    return torch.cat(trained), spare[:: max(len(spare) // HELD_OUT, 1)][:HELD_OUT].clone()


@torch.no_grad()
def judge(model: Any, tokenizer: Any, rows: torch.Tensor) -> tuple[float, str]:
    """The loss on those rows, and a continuation of the prompt."""
    loss = sum(model(part, labels=part).loss.item() * len(part) for part in torch.split(rows, 8))
    torch.manual_seed(0)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    [tokens] = model.generate(**prompt, max_new_tokens=40, do_sample=True, top_k=20)
    return loss / len(rows), tokenizer.decode(tokens)


def peer(report: Reporter, model: Path, rows: Path, sync_every: int) -> None:
    def on_round(run: atoll.torch.DiLoCo) -> None:
        assert run.last_round is not None
        report("round", **vars(run.last_round), model=run.fingerprint)

    diloco = atoll.transformers.DiLoCo(sync_every=sync_every, on_round=on_round)

    class Watch(TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            report("entered", step=state.global_step)

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            """The victim dies in round 2, so it is back once a later round has both peers."""
            report("step", step=state.global_step)
            last = diloco.run.last_round
            if last is not None and last.number > 2 and len(last.contributors) == len(PEERS):
                control.should_training_stop = True

    arguments = TrainingArguments(
        str(report.folder / report.name),
        max_steps=100 * sync_every,
        per_device_train_batch_size=BATCH,
        learning_rate=5e-5,
        lr_scheduler_type="constant",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(model),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.load(rows)],
        callbacks=[diloco, Watch()],
    )
    report("up")
    trainer.train()
    trainer.save_model()
    report("saved")


def train(scratch: Path, sync_every: int) -> None:
    def found(kind: str, name: str, **details: object) -> list[Event]:
        wanted = {"kind": kind, "name": name, **details}.items()
        return [event for event in fleet.events if wanted <= event.items()]

    with (
        hosts.Network(2, bits_per_second=BITS_PER_SECOND, round_trip=ROUND_TRIP) as network,
        Fleet(scratch / "fleet") as fleet,
    ):
        trip, rate = network.round_trip(*network), network.bandwidth(network[0], network[1])
        print(f"One TCP stream measured {rate / 1e6:.1f} Mbit/s and {trip * 1e3:.1f} ms.")
        start = time.monotonic()
        fleet.start("server", network[0], serve, len(PEERS), 10)
        for name, host in zip(PEERS, network, strict=True):
            fleet.start(name, host, peer, scratch / "base", scratch / "rows.pt", sync_every)
        fleet.wait_for(lambda: found("round", "victim"), "the first round", PATIENCE)
        fleet.wait_for(lambda: found("step", "victim", step=sync_every + 2), "a step", PATIENCE)
        killed = time.monotonic()
        fleet.kill("victim")
        fleet.restart("victim")
        fleet.wait_for(lambda: all(found("saved", name) for name in PEERS), "the end", PATIENCE)

    for one in found("round", "survivor"):
        print(
            f"{one['time'] - start:4.0f} s: round {one['number']}, step {one['step']}, "
            f"loss {one['metrics']['loss']:.3f}, {one['bytes_sent'] / 1e6:.0f} MB sent in "
            f"{one['seconds']:.1f} s, from {' and '.join(one['contributors'])}"
        )
    up, entered = found("up", "victim")[-1], found("entered", "victim")[-1]
    print(
        f"The victim was killed at {killed - start:.0f} s, had its model loaded at "
        f"{up['time'] - start:.0f} s, and was back at {entered['time'] - start:.0f} s, "
        f"at step {entered['step']}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a text file, or a folder of them")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--sync-every", type=int, default=20, help="at least 4")
    options = parser.parse_args()
    if options.sync_every < 4:
        parser.error("--sync-every must be at least 4, to leave time for the kill")
    if not options.data.exists():
        parser.error(f"there is no {options.data}")

    torch.set_num_threads(1)  # As the peers have; more of them crawl on a busy machine.
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rows, held_out = rows_of(options.data, tokenizer)
    with tempfile.TemporaryDirectory(prefix="atoll-bench-") as folder:
        scratch = Path(folder)
        model = AutoModelForCausalLM.from_pretrained(options.model)
        model.save_pretrained(scratch / "base")  # The test hosts reach no hub.
        torch.save(rows, scratch / "rows.pt")
        before, old_text = judge(model, tokenizer, held_out)
        del model
        try:
            train(scratch, options.sync_every)
        except (Failure, hosts.Unavailable) as error:
            sys.exit(str(error))
        first, second = (AutoModelForCausalLM.from_pretrained(scratch / "fleet" / n) for n in PEERS)
        if not all(map(torch.equal, first.parameters(), second.parameters())):
            sys.exit("the peers saved different models")
        after, text = judge(second, tokenizer, held_out)
    print(f"Both peers saved the same bits. Held-out loss: {before:.3f} before, {after:.3f} after.")
    print(f"Before: {old_text!r}\nAfter: {text!r}")
    if not after < before:
        sys.exit("the held-out loss did not fall")


if __name__ == "__main__":
    main()
