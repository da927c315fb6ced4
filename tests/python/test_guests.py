"""Peers that may only download the model and submit updates."""

import base64
import contextlib
import itertools
import math
import re
import signal
import ssl
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import atoll
import atoll.torch
import rogue
from atoll.robust import Mean, Median, TrimmedMean, Zeno
from harness import ATOLL, PATIENCE, Event, wait_for
from hosts import network_or_skip
from journal import MEAN, Flag
from rogue import Rogue
from test_invites import attempt

# The journal's peers all add to the model, and this loss likes that.
GROWTH = Zeno(lambda point, _: -float(point.mean()), rho=0)


def half_square(point, _):
    return float((point**2).sum() / 2)


@pytest.fixture
def run_with(serve, journal):
    """Two owners train. Gives the coordinator, a guest invite and the owners."""

    def start(*options, defense=GROWTH, **training):
        coordinator = serve("--peers", 2, *options)
        owners = [
            coordinator.start(lambda g: journal.train(g, defense=defense, **training), name=name)
            for name in ("a", "b")
        ]
        journal.await_round_of("a", "b")
        return coordinator, coordinator.command("invite"), owners

    return start


def end_together(journal, peers):
    journal.end.set()
    assert len({peer.result() for peer in peers}) == 1


def rejections(journal, name):
    return [one["rejected"][name] for one in journal.rounds() if name in one["rejected"]]


SCRIPT = """
import hashlib, json, torch, atoll.torch
from torch import nn
group = atoll.connect()
torch.manual_seed(group.slot)
model = nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Linear(300, 300))
model.append(nn.Linear(300, 1))
model[2].requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def loss(model, x):
    return (model(x) - x.sum(1, keepdim=True)).square().mean()

options = {"sync_every": 4, "grace": None, "defense": atoll.robust.Zeno(loss, [torch.randn(64, 4)])}
if group.is_guest:
    options = {"transform": atoll.faults.SignFlip(20) if group.slot > 2 else None}
rounds = []
options["on_round"] = lambda run: rounds.append([run.last_round.step, run.last_round.contributors])
with atoll.torch.DiLoCo(model, optimizer, **options) as run:
    for _ in run.steps(10):
        loss(model, torch.randn(64, 4)).backward()
        optimizer.step()
        optimizer.zero_grad()
bits = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
print(json.dumps([hashlib.sha256(bits).hexdigest(), run.finished, rounds]))
"""


def test_launched_guests_take_the_runs_settings_and_end_with_its_bits(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [ATOLL, "launch", "-n", "4", "--guests", "3", tmp_path / "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert done.returncode == 0, done.stderr
    lines = [line.split("] ", 1)[1] for line in done.stdout.splitlines() if '["' in line]
    assert len(lines) == 4 and len(set(lines)) == 1, done.stdout
    assert re.findall(r"\[(\d+), \[", lines[0]) == ["4", "8", "10"] and "true" in lines[0]
    assert "peer-1" in lines[0] and "peer-2" in lines[0] and "peer-3" not in lines[0]


def test_a_guest_has_no_rank_and_no_collectives(run_with, journal):
    coordinator, invite, owners = run_with()

    def guest(group):
        model = nn.Linear(1, 1)
        parallel = atoll.torch.DataParallel(model, torch.optim.SGD(model.parameters()))
        for call in (group.barrier, group.heal, lambda: group.send(1, to=0), parallel.__enter__):
            with pytest.raises(atoll.Refused, match="is a guest"):
                call()
        with pytest.raises(atoll.Mismatch, match=r"\(4,\) on this peer and .*\(3,\) in the run"):
            journal.train(group, size=4)
        return group.is_guest, group.rank, group.size, group.name, group.slot

    assert coordinator.start(guest, invite=invite).result() == (True, -1, 0, "guest-0", 2)
    end_together(journal, owners)


@pytest.mark.parametrize(
    ("defense", "room"), [(None, 0), (Mean(), 0), (Median(), 1), (TrimmedMean(5), 1)]
)
def test_a_rule_admits_no_more_guests_than_it_withstands(run_with, journal, defense, room):
    coordinator, invite, peers = run_with(defense=defense)
    if room:
        peers.append(coordinator.start(journal.train, invite=invite, name="g"))
        journal.await_round_of("a", "b", "g")
    one_more = coordinator.start(journal.train, invite=invite, may_raise=atoll.Refused)
    assert ("withstands 1 guests" if room else "has no defense") in one_more.result()
    journal.end.set()
    assert all(isinstance(peer.result(), bytes) for peer in peers)


@pytest.mark.parametrize("fault", ["host", "coordinator", "freeze"])
def test_a_guest_goes_on_through_faults(run_with, journal, fault):
    coordinator, invite, owners = run_with(
        "--silence", 2 if fault == "freeze" else 10, size=100_000
    )
    guest = coordinator.start(lambda g: journal.train(g, size=100_000), invite=invite, name="g")
    journal.await_round_of("a", "b", "g")
    left = ["a", "b"]
    if fault == "host":  # The first guest goes to the owner that connected first.
        first = left.index(re.search(r"(\w) connected", coordinator.log())[1])
        owners.pop(first).kill()
        left.pop(first)
    elif fault == "coordinator":
        coordinator.restart()
    else:
        guest.signal(signal.SIGSTOP)
        journal.await_round_of("a", "b")
        guest.signal(signal.SIGCONT)
    journal.await_round_of(*left, "g")
    end_together(journal, owners)
    assert isinstance(guest.result(), bytes)
    journal.check_one_history(mean=False)


def test_a_name_belongs_to_its_invite_and_a_ban_closes_that(run_with, journal):
    coordinator, invite, owners = run_with()
    other = coordinator.command("invite")
    assert "belongs to another invite" in attempt(invite, name="a")
    assert attempt(invite, name="old") == "old"
    assert "must be printable" in attempt(invite, name="a\0b")
    guest = coordinator.start(journal.train, invite=invite, name="g", may_raise=atoll.Refused)
    journal.await_round_of("a", "b", "g")
    assert "another peer is connected" in attempt(invite, name="g")
    assert "belongs to another invite" in attempt(other, name="g")

    assert coordinator.command("ban", "g") == "banned g; its invite takes no new names"
    assert "it was banned" in guest.result()
    coordinator.restart()
    assert attempt(invite, name="g") == "Refused: g is banned from this run"
    assert "takes no new names" in attempt(invite, name="g2")
    assert "takes no new names" in attempt(invite)
    assert attempt(invite, name="old") == "old"
    assert attempt(other, name="g2") == "g2"
    end_together(journal, owners)


@pytest.mark.parametrize("role", ["first", "further"])
def test_an_owner_takes_its_name_from_a_guest_that_came_first(serve, role):
    coordinator = serve()
    invite = coordinator.command("invite")
    own = {"invite": coordinator.command("invite", "--role", "owner")} if role == "further" else {}
    with Rogue(invite, coordinator.folder, "a") as squatter:
        squatter.hear("welcome")
        assert coordinator.start(lambda group: group.name, name="a", **own).result() == "a"
        assert "an owner was given its name" in squatter.hear("dismissal")["reason"]
    coordinator.restart()
    assert "belongs to another invite" in attempt(invite, name="a")


def test_named_expired_and_forged_invites_and_a_ban_with_no_coordinator(serve):
    coordinator = serve()
    brief = coordinator.command("invite", "--expires", "1s")
    named = coordinator.command("invite", "--role", "owner", "--name", "é b")
    assert attempt(named) == "é b"
    assert "this invite is for é b" in attempt(named, name="c")
    wait_for(lambda: "has expired" in attempt(brief), "the invite to expire")
    with Rogue(brief, coordinator.folder, resumes=1) as liar:
        assert "has expired" in liar.hear("dismissal")["reason"]

    guests = coordinator.command("invite")
    plain = base64.urlsafe_b64decode(guests[7:]).replace(b" g", b" o")
    with Rogue("atoll1-" + base64.urlsafe_b64encode(plain).decode(), coordinator.folder) as r:
        assert "does not accept this invite" in r.hear("dismissal")["reason"]
    with Rogue(guests, coordinator.folder, bans="é b") as asker:
        assert asker.hear("dismissal")["reason"] == "only an owner can ban"

    coordinator.server.kill()
    coordinator.server.wait()
    assert coordinator.command("ban", "é b").startswith("banned")
    coordinator.serve()
    assert "is banned" in attempt(named)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["invite", "{run}", "--expires", "7"], "such as 90s"),
        (["invite", "{run}/none"], "holds no owner.invite"),
        (["ban", "{run}/none", "x"], "holds no owner.invite"),
        (["launch", "-n", "2", "--guests", "2", "true"], "leaves no owner"),
        (["launch", "-n", "2", "--guests", "1", "--engine", "gloo", "true"], "stream engine"),
    ],
)
def test_bad_commands_are_named(serve, arguments, words):
    folder = serve().folder
    command = [ATOLL, *(word.format(run=folder) for word in arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert done.returncode == 1 and words in done.stderr and not done.stdout


SIZE = 40_000  # Two chunks, the second of which ends in padding.
CHUNK = np.ones(32_768, "f4").tobytes()
LAST = np.ones(7_296, "f4")


def wrong_size(one):
    one.tell_host(rogue.UPDATE, CHUNK[:-4])


def values_past_the_end(one):
    for round in range(one.round, one.round + 10**6):
        one.tell_host(rogue.UPDATE, CHUNK, round=round)
        one.tell_host(rogue.UPDATE, LAST.tobytes(), 1, round=round)
        one.hear("bulletin")


def two_updates(one):
    for _ in range(2):
        one.tell_host(rogue.BAD_UPDATE)


def flood_of_questions(one):
    for _ in range(5000):
        one.tell_host(rogue.HOLDS, round=0)


def trickle(one):
    one.tell_host(rogue.UPDATE, CHUNK)
    while True:
        one.hear("bulletin")


def future(one):
    one.tell_host(rogue.WANTS_RESULT, round=2**63 - 1)


def message(one):
    one.tell_host(0, b"for you", kind=rogue.MESSAGE)


def missing_bytes(one):
    while True:
        one.tell_host(rogue.WANTS_SUMMARY, part=2**32 - 1)
        one.round = one.hear("bulletin")["commit"]["record"]["number"]


@pytest.mark.parametrize(
    ("misdeed", "words"),
    [
        (wrong_size, "wrong size: part 0 has 131068 bytes"),
        (values_past_the_end, "values where the model has none"),
        (two_updates, "more than one update"),
        (flood_of_questions, "it floods: it asked"),
        (trickle, "it trickles"),
        (future, "it spoke of round"),
        (message, "a frame that no guest may send"),
        (missing_bytes, "bytes that the model does not have"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_guest_that_misbehaves_is_dropped_alone_and_named(run_with, journal, misdeed, words):
    held = Flag()

    def pause(run, step):
        wait_for(lambda: not held.is_set(), "the end of the flood")

    silence = 2 if misdeed is trickle else 30
    coordinator, invite, owners = run_with("--silence", silence, size=SIZE, before_step=pause)
    guest = coordinator.start(lambda g: journal.train(g, size=SIZE), invite=invite, name="g")
    journal.await_round_of("a", "b", "g")
    with Rogue(invite, coordinator.folder).lodge() as one:
        if misdeed is flood_of_questions:  # Each round counts them anew.
            held.set()
        with contextlib.suppress(AssertionError, ConnectionError, ssl.SSLError):
            misdeed(one)
        wait_for(lambda: "the guest rogue is gone" in coordinator.log(), "its dismissal")
        held.clear()
        wait_for(lambda: words in str(rejections(journal, "rogue")), "the rejection")
    journal.await_round_of("a", "b", "g")
    end_together(journal, owners)
    assert isinstance(guest.result(), bytes)
    assert "lost" not in coordinator.log()
    assert str(rejections(journal, "rogue")).count("dropped") == 1


@pytest.mark.parametrize("then", ["nothing", "an owner dies", "it comes back"])
def test_a_guest_that_is_dropped_while_a_round_is_scored_is_named_once(serve, journal, then):
    coordinator = serve("--silence", 60)
    held, scoring = Flag(), Event()

    def slow_growth(point, _):
        if held.is_set():
            scoring.set()
            wait_for(lambda: not held.is_set(), "the guest's misdeed")
        return -float(point.mean())

    def owner(defense):
        return lambda group: journal.train(group, defense=defense, grace=None)

    host = coordinator.start(owner(GROWTH), name="a")
    journal.await_round_of("a")
    invite = coordinator.command("invite")
    other = coordinator.start(owner(Zeno(slow_growth, rho=0)), name="b")
    journal.await_round_of("a", "b")
    held.set()
    assert scoring.wait(PATIENCE)
    with Rogue(invite, coordinator.folder).lodge() as one:
        assert one.lodging["host"]["name"] == "a"
        message(one)
        one.hear("dismissal")
    if then == "an owner dies":
        other.kill()
    elif then == "it comes back":
        coordinator.start(journal.train, invite=invite, name="rogue")
        wait_for(lambda: coordinator.log().count("rogue connected") == 2, "its return")
    held.clear()
    left = {"nothing": ["a", "b"], "an owner dies": ["a"], "it comes back": ["a", "b", "rogue"]}
    journal.await_round_of(*left[then])
    journal.await_round_of(*left[then])
    journal.end.set()
    host.result()
    assert str(rejections(journal, "rogue")).count("dropped") == 1


@pytest.mark.parametrize("kind", ["accuse", "vote", "expel", "flood", "lie"])
def test_nothing_that_a_guest_tells_the_coordinator_steers_the_run(run_with, journal, kind):
    coordinator, invite, owners = run_with(grace=None)
    boast = {"steps": 10**9, "cursor": 10**9, "weight": 1e9, "has_work": True, "urgent": True}
    with Rogue(invite, coordinator.folder, report=boast | {"metrics": {"loss": 1}}).lodge() as one:
        ids = [1, 2]
        if kind == "accuse":
            for peer in ids:
                one.say("broken", peer=peer, reason="", had_worked=True, silent=True)
        elif kind == "vote":
            nothing = {"guests": [], "rejected": {}, "scores": {}, "late": []}
            one.say("vote", epoch=9, outcome=4, reason="", at=rogue.NOWHERE, screening=nothing)
        elif kind == "expel":
            one.say("expulsion", guest=1, reason="I say so")
        elif kind == "flood":
            for _ in range(100):
                one.say("broken", peer=99, reason="", had_worked=False, silent=False)
        else:
            one.tell_host(rogue.UPDATE, np.r_[[4] * 3, [0] * 125].astype("f4").tobytes())
            one.say("bye", at=rogue.NOWHERE)
        reason = {"accuse": "lost the link", "flood": "floods"}.get(kind, "may only download")
        assert kind == "lie" or reason in one.hear("dismissal")["reason"]
    journal.await_round_of("a", "b")
    end_together(journal, owners)
    for entry in journal.rounds()[:-2]:
        assert entry["step"] == 2 * entry["number"] and not entry["metrics"]
        assert {"a", "b"} <= set(entry["contributors"])


def resident_bytes(peer):
    status = Path(f"/proc/{peer.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+) kB", status)[1]) << 10


def test_an_owners_memory_does_not_grow_with_its_guests_updates(serve, journal):
    size, count = 1 << 22, 12
    coordinator = serve("--silence", 60)
    hold = Event()

    def wait(run, step):
        if step == 2:
            hold.wait()

    options = {"size": size, "defense": GROWTH, "before_step": wait, "grace": None}
    owner = coordinator.start(lambda group: journal.train(group, steps=4, **options))
    wait_for(journal.rounds, "a round")
    invite = coordinator.command("invite")
    before = resident_bytes(owner)
    with contextlib.ExitStack() as stack:
        for k in range(count):
            one = stack.enter_context(Rogue(invite, coordinator.folder, f"g{k}").lodge())
            for part in range(4 * size // len(CHUNK)):
                one.tell_host(rogue.UPDATE, CHUNK, part)
            one.tell_host(rogue.WANTS_SUMMARY)
            while one.link.receive()[0] == rogue.HEARTBEAT:
                pass
        assert resident_bytes(owner) - before < count * 4 * size / 8
        hold.set()
        wait_for(lambda: len(journal.rounds()) == 2, "the round")
    assert len(journal.rounds()[1]["scores"]) == count + 1
    assert isinstance(owner.result(), bytes)


def test_a_slow_guest_on_a_slow_link_contributes_and_reasons_are_told_apart(serve, journal):
    """An update of 1 MB takes 0.4 s each way."""
    training = {"size": 1_000_000, "sync_every": 10, "compression": "int8"}
    flags = {name: Event() for name in ("late", "NaN", "score")}

    def spoil(run, step):
        if flags["late"].is_set():
            wait_for(lambda: "late" in str(rejections(journal, "g")[-1:]), "a round without it")
        elif flags["NaN"].is_set():
            run.params[0] = np.nan
        elif flags["score"].is_set():
            run.params -= 100

    def guest(group):
        return journal.train(group, size=training["size"], pause=0.1, before_step=spoil)

    with network_or_skip(2, bits_per_second=20e6) as network:
        coordinator = serve("--listen", ":0", "--silence", 3, later=True)
        coordinator.prefix = network[0].prefix
        coordinator.serve()
        with network[0].inside():
            owner = coordinator.start(
                lambda group: journal.train(group, pause=0.02, defense=GROWTH, **training), name="a"
            )
        with network[1].inside():
            slow = coordinator.start(guest, invite=coordinator.command("invite"), name="g")
        first = journal.await_round_of("a", "g")["number"]
        journal.await_round_of("a", "g")
        assert all("g" in one["contributors"] for one in journal.rounds()[first - 1 :])
        for words in ("NaN", "score", "late"):
            before = len(rejections(journal, "g"))
            flags[words].set()
            wait_for(lambda w=words, n=before: w in str(rejections(journal, "g")[n:]), words)
            flags[words].clear()
        journal.end.set()
        assert isinstance(owner.result(), bytes) and isinstance(slow.result(), bytes)


@pytest.mark.parametrize("kind", ["at the bar", "tiny", "owner NaN", "owner uphill"])
def test_many_guests_cannot_make_a_run_worse_than_its_owners_alone(serve, kind):
    coordinator = serve("--peers", 2)
    invite = coordinator.command("invite")
    start = np.r_[np.full(50, 8.0), np.zeros(50)]
    ready = [Event() for _ in range(5)]

    def owner(group):
        rate = (
            {"owner NaN": np.nan, "owner uphill": -0.3}.get(kind, 0.3) if group.slot == 0 else 0.3
        )
        with atoll.DiLoCo(
            start, sync_every=1, grace=None, defense=Zeno(half_square), **MEAN
        ) as run:
            assert all(event.wait(PATIENCE) for event in ready)
            scores = []
            for _ in run.steps(4):
                run.step((1 - rate) * run.params)
                scores.append(run.last_round.scores)
        return half_square(run.params, None), scores

    def guest(group, event):
        with atoll.DiLoCo(start) as run:
            event.set()
            for _ in run.steps(4):
                x = run.params
                aside = np.r_[np.zeros(50), x[:50]]
                run.step(x - (1e-3 * x if kind == "tiny" else 0.1 * x + 0.4 * aside))

    owners = coordinator.start_in_order([owner] * 2)
    guests = [coordinator.start(lambda g, e=e: guest(g, e), invite=invite) for e in ready]
    loss, scores = owners[1].result()
    assert [one.result() for one in guests] == [None] * 5
    assert all(sum(score > 0 for score in one.values()) >= 6 for one in scores)
    assert loss <= 1.05 * half_square(start * 0.7**4, None)


def test_a_guest_reaches_an_owner_behind_nat_through_the_relay(serve, journal):
    coordinator = serve()
    hidden = {"advertise": "127.0.0.1:1", "name": "a"}
    owner = coordinator.start(lambda group: journal.train(group, defense=GROWTH), **hidden)
    guest = coordinator.start(journal.train, invite=coordinator.command("invite"), name="g")
    journal.await_round_of("a", "g")
    journal.end.set()
    assert isinstance(owner.result(), bytes) and isinstance(guest.result(), bytes)


def test_guests_that_keep_coming_and_never_deliver_do_not_hold_a_round_open(run_with, journal):
    coordinator, invite, owners = run_with("--silence", 30)
    start = journal.rounds()[-1]["number"]
    with contextlib.ExitStack() as stack:
        last = None
        for k in itertools.count():  # Each comes before the last has gone.
            one = stack.enter_context(Rogue(invite, coordinator.folder, f"g{k}").lodge())
            if last is not None:
                last.close()
            last = one
            rounds = journal.rounds()
            if k >= 10 and rounds[-1]["number"] > start + 2 and "went away" in str(rounds):
                break
            assert k < 300
    end_together(journal, owners)


@pytest.mark.parametrize("loop", ["steps", "plain"])
def test_a_guest_that_holds_the_last_round_may_stay_after_its_host(serve, loop):
    coordinator = serve()
    entered, gone = Event(), Event()

    def peer(group):
        with atoll.DiLoCo(np.ones(2), sync_every=2, grace=None, defense=GROWTH, **MEAN) as run:
            entered.set() if group.is_guest else entered.wait(PATIENCE)
            for _ in run.steps(4) if loop == "steps" else range(4):
                run.step(run.params + 1)
            if group.is_guest:
                assert gone.wait(PATIENCE)
                for _ in range(3 if loop == "plain" else 0):
                    run.step(run.params + 1)
        return run.params.tolist()

    owner = coordinator.start(peer)
    guest = coordinator.start(peer, invite=coordinator.command("invite"))
    assert owner.result() == [5, 5]
    gone.set()
    assert guest.result() == [5, 5]


@pytest.mark.parametrize("when", ["at a step", "on leaving"])
def test_a_guest_gets_frozen_tensors_without_waiting_for_a_round(serve, when):
    coordinator = serve("--silence", 60)
    founded, entered, leaving = Event(), Event(), Event()

    def peer(group):
        model = nn.ParameterList([torch.ones(2), torch.full((3,), 2.0 if group.is_guest else 1.0)])
        model[1].requires_grad_(False)
        optimizer = torch.optim.SGD(model[:1].parameters(), 0.01)
        zeno = Zeno(lambda model, _: model[0].sum())
        with atoll.torch.DiLoCo(model, optimizer, sync_every=10**9, defense=zeno) as run:
            entered.set() if group.is_guest else founded.set()
            if not group.is_guest and when == "at a step":
                wait_for(lambda: optimizer.step() or entered.is_set(), "the guest")
                assert run.last_round is None
            elif not group.is_guest:
                assert leaving.wait(PATIENCE)
        return model[1].tolist()

    owner = coordinator.start(peer)
    assert founded.wait(PATIENCE)
    invite = coordinator.command("invite")
    if when == "at a step":
        assert coordinator.start(peer, invite=invite).result() == [1] * 3
    else:
        with Rogue(invite, coordinator.folder).lodge() as one:
            leaving.set()
            assert one.hear("bulletin")["commit"]["released"]
            one.tell_host(rogue.WANTS_FROZEN, part=1 << 32)  # The first is the schedulers'.
            while (frame := one.link.receive())[0] == rogue.HEARTBEAT:
                pass
            assert np.frombuffer(frame[1], "f4").tolist() == [1] * 3
    assert owner.result() == [1] * 3


def test_guests_alone_do_not_move_the_model(serve):
    """With no owner's update to compare them with, nothing says which of them are honest."""
    coordinator = serve()
    entered = Event()

    def peer(group):
        weight = 1 if group.is_guest else 0
        with atoll.DiLoCo(np.ones(2), sync_every=1, defense=GROWTH, weight=weight) as run:
            entered.set() if group.is_guest else entered.wait(PATIENCE)
            for _ in run.steps(10):
                run.step(run.params + 1)
                assert run.params.tolist() == [1, 1]

    owner = coordinator.start(peer, may_raise=atoll.Error)
    coordinator.start(peer, invite=coordinator.command("invite"), may_raise=atoll.Error)
    assert "no usable update (every owner's weight is zero)" in owner.result()


@pytest.mark.parametrize("harm", ["huge", "raises"])
def test_a_guest_cannot_use_what_a_loss_ignores_or_chokes_on(serve, harm):
    coordinator = serve("--peers", 2)
    entered = Event()
    zeno = Zeno(lambda point, _: -math.log(point[0]), drop=1, rho=0)

    def peer(group):
        work = {"huge": [2, 1e37], "raises": [-60, 0]}[harm] if group.is_guest else [1, 0]
        with atoll.DiLoCo(np.ones(2), sync_every=1, grace=None, defense=zeno, **MEAN) as run:
            entered.set() if group.is_guest else entered.wait(PATIENCE)
            for _ in run.steps(2):
                run.step(run.params + work)
        return run.params.tolist(), run.last_round.rejected["g"]

    peers = [coordinator.start(peer) for _ in range(2)]
    peers.append(coordinator.start(peer, invite=coordinator.command("invite"), name="g"))
    for point, reason in (one.result() for one in peers):
        assert point == [3, 1] and ("100 times" if harm == "huge" else "not finite") in reason


def test_a_guest_cannot_stand_in_for_an_owner_while_the_coordinator_recovers(run_with, journal):
    coordinator, invite, owners = run_with("--silence", 30)
    owners[1].signal(signal.SIGSTOP)
    coordinator.restart()
    with Rogue(invite, coordinator.folder, name="b") as impostor:
        time.sleep(0.5)  # Nothing is to happen, so there is no event to wait for.
        owners[1].signal(signal.SIGCONT)
        assert "belongs to another invite" in impostor.hear("dismissal")["reason"]
    journal.await_round_of("a", "b")
    assert "lost" not in coordinator.log()
    end_together(journal, owners)


def test_a_guest_heeds_sigterm_while_its_run_has_no_owner(serve, run_with, journal, tmp_path):
    def stop(run, step):  # So that the guest is not left with half of a round.
        if run.last_round and "g" in run.last_round.contributors:
            Event().wait(PATIENCE)

    coordinator, invite, owners = run_with(before_step=stop, grace=None)
    guest = coordinator.start(
        lambda group: journal.train(group, checkpoint=tmp_path / "saves"), invite=invite, name="g"
    )
    wait_for(
        lambda: any(e["name"] == "g" and "g" in e["contributors"] for e in journal.entries()),
        "the guest to hold the last round",
    )
    for owner in owners:
        owner.kill()
    wait_for(lambda: "the guest g is gone" in coordinator.log(), "the guest to lose its host")
    guest.signal(signal.SIGTERM)
    assert isinstance(guest.result(), bytes)

    coordinator = serve()
    coordinator.start(lambda group: journal.train(group, defense=GROWTH))
    again = coordinator.start(
        lambda group: journal.train(group, checkpoint=tmp_path / "saves"),
        invite=coordinator.command("invite"),
        may_raise=atoll.Refused,
    )
    assert "give it another folder" in again.result()


def test_guests_keep_no_slot_from_an_owner(serve):
    coordinator = serve("--slots", 2)
    invite = coordinator.command("invite")
    assert [attempt(invite, name=name) for name in "wxyz"] == list("wxyz")
    with Rogue(invite, coordinator.folder, "first") as first:
        assert first.hear("welcome")["slot"] == 0
        with Rogue(invite, coordinator.folder, "second") as second:
            second.hear("welcome")
            assert coordinator.start(lambda group: group.slot).result() == 1
            assert "an owner needs its slot" in second.hear("dismissal")["reason"]
