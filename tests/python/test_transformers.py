"""Hugging Face's Trainer and Accelerate, with tiny models made from a config."""

import copy
import gc
import hashlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from functools import partial
from itertools import pairwise

import peft
import pytest
import tokenizers
import torch
import transformers
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, TrainerCallback

import atoll
import atoll.transformers
from harness import ATOLL, KILLED, PATIENCE, ROOT, Process, die, wait_for
from journal import MEAN, Flag

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

RATE = 0.01
# An example's first token is its index.
DATA = [
    {"input_ids": row, "labels": row}
    for row in (torch.arange(32)[:, None] + 3 * torch.arange(8)) % 64
]


@pytest.fixture(autouse=True)
def frozen_heap():
    """Each train() collects garbage, which would have a forked peer copy all of this process."""
    gc.freeze()
    yield
    gc.unfreeze()


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DATA)


def make_model(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
    dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropout, bos_token_id=0, eos_token_id=0))


def bits(model):
    tensors = [one.detach().float().flatten() for one in model.state_dict().values()]
    return hashlib.sha256(torch.cat(tensors).numpy().tobytes()).hexdigest()


class Watched(transformers.Trainer):
    """Notes the step, the rate and the examples of each batch, and calls `before(step)`."""

    def training_step(self, model, inputs, items):
        step = self.state.global_step
        self.before(step)
        rate = self.optimizer.param_groups[0]["lr"]
        self.taken.append((step, rate, inputs["input_ids"][:, 0].tolist()))
        self.items = items
        return super().training_step(model, inputs, items)

    def logged(self, key):
        return {one["step"]: one[key] for one in self.state.log_history if key in one}


def make_trainer(folder, *callbacks, model=None, data=DATA, before=lambda step: None, **arguments):
    arguments = {
        "max_steps": 12,
        "per_device_train_batch_size": 2,
        "learning_rate": RATE,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        **arguments,
    }
    trainer = Watched(
        make_model() if model is None else model,
        transformers.TrainingArguments(str(folder), **arguments),
        train_dataset=data,
        eval_dataset=DATA[:4],
        callbacks=list(callbacks),
    )
    trainer.taken, trainer.before = [], before
    return trainer


def diloco(**options):
    return atoll.transformers.DiLoCo(**{"sync_every": 4, **options})


def follows_the_schedule(taken, total):
    return all(rate == pytest.approx(RATE * (1 - step / total)) for step, rate, _ in taken)


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize("data", [DATA, Streamed()], ids=["indexed", "stream"])
def test_alone_with_a_plain_mean_it_trains_as_the_trainer_does(peers, tmp_path, data):
    def peer(group):
        results = []
        for callbacks in ([], [diloco(**MEAN)]):
            trainer = make_trainer(
                tmp_path, *callbacks, data=data, gradient_accumulation_steps=3, max_steps=14
            )
            loss = trainer.train().training_loss
            weights = trainer.model.lm_head.weight.flatten().tolist()
            results.append((trainer.taken, trainer.state.epoch, [loss, *weights]))
        return results

    [(plain, ours)] = peers(1, peer)
    assert ours[:2] == plain[:2] and ours[2] == pytest.approx(plain[2], abs=1e-5)


def test_peers_match_a_pytorch_loop_on_their_batches(peers, tmp_path):
    def peer(group):
        options = {"outer_warmup": 0, "compression": "none"}
        trainer = make_trainer(
            tmp_path,
            diloco(**options),
            model=make_model(group.slot),
            max_steps=10,
            gradient_accumulation_steps=2,
            optim="sgd",
            max_grad_norm=0,
            logging_steps=4,
        )
        trainer.train()

        model = make_model(group.slot)
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        with atoll.torch.DiLoCo(model, optimizer, sync_every=4, **options):
            for number, (_, rate, indices) in enumerate(trainer.taken):
                batch = torch.stack([DATA[index]["input_ids"] for index in indices])
                model(batch, labels=batch, num_items_in_batch=trainer.items).loss.backward()
                if number % 2:
                    optimizer.param_groups[0]["lr"] = rate
                    optimizer.step()
                    optimizer.zero_grad()
        torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
        assert follows_the_schedule(trainer.taken, 10)
        assert (trainer.logged("round"), trainer.logged("peers")) == ({4: 1, 8: 2}, {4: 2, 8: 2})
        return bits(trainer.model), trainer.logged("loss")[8], trainer.logged("round_loss")[8]

    first, second = peers(2, peer)
    assert first[0] == second[0] and first[1] != second[1]
    assert first[2] == pytest.approx((first[1] + second[1]) / 2)


@pytest.mark.parametrize("order", ["random", "sequential", "group_by_length", "stream"])
def test_peers_with_one_seed_take_different_batches_and_all_of_an_epoch(peers, tmp_path, order):
    def peer(group):
        arguments = {"max_steps": -1, "num_train_epochs": 2, "train_sampling_strategy": order}
        if order == "stream":
            arguments = {"max_steps": 32, "data": Streamed()}
        trainer = make_trainer(tmp_path, diloco(), **arguments)
        trainer.train()
        return [index for *_, batch in trainer.taken for index in batch], torch.rand(()).item()

    (first, draw), (second, other_draw) = peers(2, peer)
    for indices in (first[:32], first[32:], second[:32], second[32:]):
        assert sorted(indices) == list(range(32))
    assert first[:8] != second[:8] and draw != other_draw
    if order != "group_by_length":  # That one draws its order from the peer's own seed.
        assert not set(first[:16]) & set(second[:16])


def test_a_peers_own_data_is_read_as_it_is(peers, tmp_path):
    def peer(group):
        trainer = make_trainer(tmp_path, diloco(own_data=True), data=Streamed(), max_steps=3)
        trainer.train()
        return [batch for *_, batch in trainer.taken]

    assert peers(2, peer) == [[[0, 1], [2, 3], [4, 5]]] * 2


@pytest.mark.parametrize("resume", [False, True])
def test_a_peer_that_returns_follows_the_runs_step_rate_and_epochs(serve, tmp_path, resume):
    coordinator = serve("--peers", 2)
    alone, entering, joined = Flag(), Flag(), Flag()
    saving = {"save_strategy": "steps", "save_steps": 4, "eval_strategy": "epoch"}

    def peer(group, before=lambda step: None, **train):
        callback = diloco(grace=None)
        trainer = make_trainer(
            tmp_path / group.name, callback, before=before, max_steps=48, logging_steps=4, **saving
        )
        loss = trainer.train(**train).training_loss
        assert callback.run.finished and follows_the_schedule(trainer.taken, 48)
        own = [mean for step, mean in trainer.logged("loss").items() if step > trainer.taken[0][0]]
        assert loss == pytest.approx(sum(own) / len(own), rel=1e-5)
        return trainer.taken, trainer.logged("eval_loss"), trainer.logged("epoch")

    def wait_for_the_other(step):
        if step == 21:
            alone.set()
            wait_for(entering.is_set, "the second peer")
        if step > 21 and not joined.is_set():
            time.sleep(0.1)

    def returning(group):
        enter = atoll.torch.DiLoCo.__enter__
        atoll.torch.DiLoCo.__enter__ = lambda run: (entering.set(), enter(run))[1]
        return peer(group, lambda step: joined.set(), resume_from_checkpoint=resume)

    first = coordinator.start(lambda group: peer(group, wait_for_the_other), name="a")
    victim = coordinator.start(lambda g: peer(g, lambda step: step == 6 and die()), name="b")
    assert victim.result() == KILLED
    wait_for(alone.is_set, "the survivor")
    taken, evaluated, epochs = coordinator.start(returning, name="b").result()
    others, all_evaluated, _ = first.result()

    start = taken[0][0]
    assert start >= 24 and [step for step, *_ in taken] == list(range(start, 48))
    assert all(epoch == step / 16 for step, epoch in epochs.items())
    assert evaluated == {step: loss for step, loss in all_evaluated.items() if step > start}
    assert list(all_evaluated) == [16, 32, 48]
    assert not any(ours == theirs for ours, theirs in zip(taken, others[start:], strict=True))


def test_a_peer_that_is_called_in_skips_steps_but_no_evaluation(peers, tmp_path):
    def peer(group):
        def lag(step):
            if group.slot == 1 and step == 1:
                wait_for(ready.is_set, "the fast peer")
            if group.slot == 1 and 1 <= step < 39:
                time.sleep(0.1)
            if group.slot == 0 and step == 39:
                ready.set()

        arguments = {"eval_strategy": "steps", "eval_steps": 30, "logging_steps": 30}
        callback = diloco(sync_every=40, grace=0.3)
        trainer = make_trainer(tmp_path, callback, before=lag, max_steps=42, **arguments)
        trainer.train()
        assert follows_the_schedule(trainer.taken, 42) and trainer.state.epoch == 42 / 16
        steps = [step for step, *_ in trainer.taken]
        return steps, trainer.logged("loss"), trainer.logged("eval_loss")

    ready = Flag()
    fast, slow = peers(2, peer)
    assert fast[0] == list(range(42)) and len(slow[0]) < 30 and slow[0][-2:] == [40, 41]
    assert 3.5 < slow[1][40] < 4.3  # Its own steps' mean, near log(64).
    assert slow[2][40] == fast[2][40]


def test_evaluations_and_saves_wait_for_a_round_and_one_peer_writes(peers, tmp_path):
    def peer(group):
        saved = []

        class Saves(TrainerCallback):
            def on_save(self, args, state, control, **_):
                saved.append(state.global_step)

        every = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps"}
        model = make_model()
        trainer = make_trainer(
            tmp_path, diloco(), Saves(), model=model, max_steps=10, save_steps=6, **every
        )
        trainer.train()
        return saved, trainer.logged("eval_loss"), bits(model)

    first, second = peers(2, peer)
    assert sorted([first[0], second[0]]) == [[], [8, 10]] and checkpoints(tmp_path) == [8, 10]
    assert first[1:] == second[1:] and list(first[1]) == [4, 8, 10]
    assert bits(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-10")) == first[2]


def test_while_streaming_they_see_the_shared_model_and_disturb_no_local_work(peers, tmp_path):
    def peer(group):
        results = []
        for strategy in ("no", "steps"):
            callback = diloco(fragments=2, overlap=2, grace=None)
            every = {"eval_strategy": strategy, "save_strategy": strategy}
            trainer = make_trainer(tmp_path, callback, eval_steps=5, save_steps=5, **every)
            trainer.train()
            assert follows_the_schedule(trainer.taken, 12)
            results.append(bits(trainer.model))
        assert results[0] == results[1]
        return results[0], trainer.logged("eval_loss")

    first, second = peers(2, peer)
    assert first == second and list(first[1]) == checkpoints(tmp_path) == [6, 10, 12]


def test_rounds_by_the_clock_end_all_peers_on_one_step(peers, tmp_path):
    def peer(group):
        trainer = make_trainer(
            tmp_path,
            diloco(sync_every=timedelta(seconds=0.1)),
            before=lambda step: time.sleep(0.03 * group.slot),
            max_steps=40,
        )
        trainer.train()
        assert follows_the_schedule(trainer.taken, 40)
        return trainer.state.global_step, bits(trainer.model)

    first, second = peers(2, peer)
    assert first == second and first[0] == 40


def test_peers_stop_early_together_and_load_the_best_model(peers, tmp_path):
    def peer(group):
        trainer = make_trainer(
            tmp_path,
            diloco(),
            transformers.EarlyStoppingCallback(2),
            max_steps=40,
            eval_strategy="steps",
            eval_steps=4,
            save_strategy="steps",
            save_steps=4,
            save_total_limit=1,
            load_best_model_at_end=True,
            metric_for_best_model="loss",
            greater_is_better=True,  # So the first is the best.
        )
        trainer.train()
        losses = trainer.logged("eval_loss")
        assert trainer.evaluate()["eval_loss"] == losses[4] > losses[12]
        assert trainer.args.output_dir == str(tmp_path)
        return trainer.state.global_step, bits(trainer.model)

    first, second = peers(2, peer)
    assert first == second and first[0] == 12


@pytest.mark.parametrize(("ours", "steps"), [(True, 18), (False, 18), (False, 16)])
def test_sigterm_saves_and_the_run_resumes_where_it_stood(peers, tmp_path, ours, steps):
    """By checkpoint= or by resume_from_checkpoint, and within an epoch or at its end."""

    def train(name, stop_at=None, resume=False):
        def terminate(step):
            if step == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)

        def peer(group):
            callback = diloco(**MEAN, checkpoint=tmp_path / name if ours else None)
            saving = {} if ours else {"save_strategy": "steps"}
            trainer = make_trainer(
                tmp_path / name, callback, before=terminate, max_steps=24, **saving
            )
            trainer.train(resume_from_checkpoint=resume and not ours)
            weights = trainer.model.lm_head.weight.flatten().tolist()
            return trainer.taken, callback.run.finished, weights

        return peers(1, peer)[0]

    whole, before, after = train("whole"), train("cut", steps - 1), train("cut", resume=True)
    assert (len(before[0]), before[1], after[1]) == (steps, False, True)
    assert before[0] + after[0] == whole[0] and after[2] == pytest.approx(whole[2], abs=1e-5)
    if ours:
        assert train("cut") == ([], True, after[2])


def test_a_trainer_that_resumes_ahead_of_the_run_goes_back_to_it(peers, tmp_path):
    def first_part(group):
        make_trainer(tmp_path, max_steps=32, save_strategy="steps", save_steps=20).train()
        callback = diloco(checkpoint=tmp_path / "run")
        stop = lambda step: step == 3 and callback.run.stop()  # noqa: E731
        make_trainer(tmp_path, callback, before=stop, max_steps=32).train()

    def second_part(group):
        trainer = make_trainer(tmp_path, diloco(checkpoint=tmp_path / "run"), max_steps=32)
        with pytest.warns(UserWarning, match="resumed at step 20, but the run stands at step 4"):
            trainer.train(str(tmp_path / "checkpoint-20"))
        return trainer.taken

    peers(1, first_part)
    [taken] = peers(1, second_part)
    assert [step for step, *_ in taken] == list(range(4, 32)) and follows_the_schedule(taken, 32)


def test_an_exception_leaves_the_run_at_once(peers, tmp_path):
    alone = Flag()

    def peer(group):
        def fail(step):
            if (group.slot, step) == (1, 5):
                raise KeyboardInterrupt

        trainer = make_trainer(tmp_path, callback := diloco(grace=None), before=fail)
        before = set(vars(trainer))
        if group.slot == 0:
            trainer.train()
            assert callback.run.last_round.contributors == [group.name]
            alone.set()
        else:
            with pytest.raises(KeyboardInterrupt):
                trainer.train()
            wait_for(alone.is_set, "the other peer's end")
        assert not any(callable(vars(trainer)[name]) for name in set(vars(trainer)) - before)

    peers(2, peer)


def test_train_after_an_exception_rejoins_the_run(peers, tmp_path):
    failed, back = Flag(), Flag()

    def peer(group):
        def fail_once(step):
            if group.slot == 0:
                time.sleep(0 if back.is_set() else 0.1)
            elif failed.is_set():
                back.set()
            elif step == 2:
                failed.set()
                raise ValueError

        trainer = make_trainer(tmp_path, diloco(grace=None), before=fail_once, max_steps=48)
        try:
            trainer.train()
        except ValueError:
            trainer.train()
        assert follows_the_schedule(trainer.taken, 48)
        return bits(trainer.model), trainer.taken[-1][0]

    first, second = peers(2, peer)
    assert first == second


def start_ranks(count, function, **variables):
    """Processes with the variables that torchrun gives its own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}

    def main(rank):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        for name, value in {**store, **place, **variables, "GLOO_SOCKET_IFNAME": "lo"}.items():
            os.environ[name] = str(value)
        return function()

    return [Process(partial(main, rank)) for rank in range(count)]


def test_the_processes_of_a_distributed_trainer_are_one_peer(serve, tmp_path):
    coordinator = serve("--peers", 2)

    def train(batch_size):
        every = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps"}
        trainer = make_trainer(
            tmp_path,
            callback := diloco(),
            per_device_train_batch_size=batch_size,
            max_steps=10,
            save_steps=6,
            **every,
        )
        trainer.train()
        assert follows_the_schedule(trainer.taken, 10) and callback.run.finished
        shared = bits(trainer.model), sorted(callback.run.last_round.contributors)
        indices = [index for *_, batch in trainer.taken[:4] for index in batch]
        return shared, indices, callback.run.is_leader, trainer.logged("eval_loss")

    ranks = start_ranks(2, lambda: train(2), ATOLL_INVITE=coordinator.invite, ATOLL_NAME="island")
    try:
        plain = coordinator.start(lambda group: train(4), name="plain")
        shared, indices, leads, losses = zip(*(p.result() for p in (*ranks, plain)), strict=True)
    finally:
        for rank in ranks:
            rank.kill()
    assert shared == (shared[0],) * 3 and shared[0][1] == ["island", "plain"]
    assert sorted(index for own in indices for index in own) == list(range(32))
    assert sum(leads) == 1 and losses[0] == pytest.approx(losses[2], rel=1e-5)
    assert checkpoints(tmp_path) == [8, 10]
    assert bits(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-10")) == shared[0][0]


def test_a_second_train_is_a_second_run(peers, tmp_path):
    def peer(group):
        trainer = make_trainer(tmp_path, callback := diloco(), max_steps=6)
        results = []
        for _ in range(2):
            loss = trainer.train().training_loss
            results.append((callback.run.id, bits(trainer.model), loss))
        assert [step for step, *_ in trainer.taken] == [*range(6), *range(6)]
        assert follows_the_schedule(trainer.taken, 6) and results[1][2] < results[0][2]
        return [result[:2] for result in results]

    first, second = peers(2, peer)
    assert first == second and first[0] != first[1]


def test_lora_sends_only_the_adapters(peers, tmp_path):
    def peer(group):
        base = make_model()
        base.resize_token_embeddings(20_000, mean_resizing=False)
        original = copy.deepcopy(base)
        torch.manual_seed(group.slot)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True))
        trainer = make_trainer(tmp_path, callback := diloco(compression="none"), model=model)
        trainer.train()
        trainer.save_model(folder := tmp_path / group.name)
        assert bits(peft.PeftModel.from_pretrained(original, folder)) == bits(model)
        assert model.base_model.model.transformer.h[0].attn.c_attn.lora_B["default"].weight.any()
        return bits(model), callback.run.last_round.bytes_sent

    first, second = peers(2, peer)
    assert first[0] == second[0] and 0 < first[1] < 4000  # The base model has 1.3 MB.


@pytest.mark.parametrize("form", ["bfloat16", "autocast", "compiled"])
def test_the_result_stays_tied_and_its_export_loads_with_from_pretrained(peers, tmp_path, form):
    dtype = torch.bfloat16 if form == "bfloat16" else torch.float32
    arguments = {
        "autocast": {"bf16": True},
        "compiled": {"torch_compile": True, "torch_compile_backend": "eager"},
    }

    def peer(group):
        model = make_model(group.slot).to(dtype)
        callback = diloco(checkpoint=tmp_path / "run")
        # A peer that compiles shares a run with one that does not.
        own = arguments.get(form, {}) if group.slot else {}
        trainer = make_trainer(tmp_path, callback, model=model, logging_steps=4, **own)
        trainer.train()
        assert all(a > b for a, b in pairwise(trainer.logged("round_loss").values()))
        assert model.lm_head.weight is model.transformer.wte.weight
        return bits(model)

    first, second = peers(2, peer)
    make_model().to(dtype).config.save_pretrained(folder := tmp_path / "exported")
    subprocess.run([ATOLL, "export", tmp_path / "run", folder / "model.safetensors"], check=True)
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    assert first == second == bits(loaded) and loaded.dtype == dtype
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_mistakes_are_named(peers, tmp_path):
    with pytest.raises(TypeError, match="no option 'sync_evry'"):
        diloco(sync_evry=3)
    with pytest.raises(TypeError, match="scheduler= comes from the Trainer"):
        diloco(scheduler=None)
    with pytest.raises(atoll.Error, match="no run until"):
        _ = diloco().run

    def peer(group):
        with pytest.raises(atoll.Error, match="two DiLoCo callbacks"):
            make_trainer(tmp_path, diloco(), diloco()).train()
        with pytest.raises(ValueError, match="sync_every"):
            make_trainer(tmp_path, diloco(sync_every=0)).train()
        make_trainer(tmp_path, diloco(), max_steps=1).train()

    peers(1, peer)


def test_atoll_imports_no_framework_and_launch_is_no_distributed_job(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys, atoll\n"
        "print(atoll.connect().size, {'torch', 'transformers'} & set(sys.modules),\n"
        "      {'RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'PMI_SIZE'} & set(os.environ))\n"
    )
    output = subprocess.check_output([ATOLL, "launch", "-n", "2", script], timeout=PATIENCE)
    assert output.count(b"2 set() set()") == 2


@pytest.mark.parametrize("example", ["trainer.py", "trainer.py --lora", "accelerated.py"])
def test_the_examples_run(peers, tmp_path, example):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{k}": k for k in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    for part in (tokenizer, make_model()):
        part.save_pretrained(tmp_path / "base")
    (tmp_path / "text").write_text(" ".join(f"w{k * 5 % 61}" for k in range(2000)))
    name, *flags = example.split()

    def peer(group):
        os.chdir(tmp_path)
        sys.argv = [name, "--data=text", "--model=base", "--steps=4", *flags]
        names = runpy.run_path(ROOT / "examples" / name)
        run = names["run"] if "run" in names else names["diloco"].run
        return bits(names["model"]), run.last_round.step, len(run.last_round.contributors)

    first, second = peers(2, peer)
    assert first == second and first[1:] == (4, 2)
    if not flags:
        tuned = bits(AutoModelForCausalLM.from_pretrained(tmp_path / "tuned"))
        assert tuned == first[0] != bits(make_model())
