"""What the processes of test_engines.py do under mpirun: mpi_peers.py FUNCTION FOLDER [ARGUMENT...]

Each leaves what it returns in the folder, under its MPI rank.
"""

import ctypes
import json
import mmap
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import atoll
import native_calls
from harness import die, wait_for

RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
FOLDER = Path(sys.argv[2])
# Beyond what MPI sends without hearing from the receiver, and within one frame.
ONE_FRAME = 30_000
MANY_FRAMES = 1_000_000


def report(value):
    (FOLDER / f"{RANK}.json").write_text(json.dumps(value))


def mark(event):
    (FOLDER / event).touch()


def wait_until(event):
    wait_for((FOLDER / event).exists, event)


def total(group, count=MANY_FRAMES):
    result = group.allreduce(np.full(count, RANK + 1, "f4"))
    assert (result == result[0]).all()
    return int(result[0])


def collectives_and_a_round():
    with atoll.connect() as group:
        sums = [total(group, count) for count in (1, ONE_FRAME, MANY_FRAMES)]
        with atoll.DiLoCo(np.zeros(MANY_FRAMES, "f4"), sync_every=1, compression="none") as run:
            for _ in run.steps(1):
                run.step(run.params + RANK)
        return group.engine, sums, np.unique(run.params).tolist()


def by_default():
    del os.environ["ATOLL_INVITE"]
    if sys.argv[3] == "default":
        del os.environ["ATOLL_ENGINE"]
    # The last stands for a peer on another host.
    with atoll.connect(shared_memory=RANK < 2) as group:
        sums = [
            total(group, 1),
            total(group),
            int(group.allreduce(np.ones(MANY_FRAMES), "mean")[0]),
        ]
        # Each peer has a bell of its own, and maps more for a link.
        shares = Path("/proc/self/maps").read_text().count("/memfd:atoll") > 1
        return group.engine, sums, shares


def connect_twice():
    sums = []
    for invite in sys.argv[3:]:
        with atoll.connect(invite) as group:
            sums.append(total(group))
    return sums


def beside_mpi4py():
    if sys.argv[3] == "before":
        from mpi4py import MPI
    group = atoll.connect()
    from mpi4py import MPI

    # A receive that would take any message of Atoll's, were that on the same communicator.
    box = np.zeros(1, "i8")
    request = MPI.COMM_WORLD.Irecv(box, MPI.ANY_SOURCE, MPI.ANY_TAG)
    ours = total(group)
    MPI.COMM_WORLD.Send(np.array([RANK + 10]), 1 - RANK)
    request.Wait()
    if sys.argv[3] == "finalized by hand":
        MPI.Finalize()
    return ours, int(box[0])


def finalizes_under_calls():
    group = atoll.connect()
    from mpi4py import MPI

    group.barrier()
    x = np.ones(MANY_FRAMES, "f4")
    # Nobody answers the first, and the others may be at any stage.
    handles = [group.recv_async(source=1 - group.rank)]
    handles += [group.allreduce_async(x, algorithm=one) for one in ("native", "direct") * 20]
    handles[1].wait()
    MPI.Finalize()
    try:
        handles[0].wait()
    except atoll.Error:
        return "raised"


def is_stuck_in_finalize():
    from mpi4py import MPI

    # Callbacks run last to first, so this one comes after Atoll's.
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: RANK == 1 and signal.pause())
    MPI.COMM_SELF.Set_attr(key, None)
    atoll.connect().barrier()
    MPI.Finalize()


def exits_in_finalize():
    atoll.connect().barrier()
    from mpi4py import MPI

    # MPICH does this when it fails there. It calls back for the world after Atoll's turn.
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: ctypes.PyDLL(None).exit(7))
    MPI.COMM_WORLD.Set_attr(key, None)
    MPI.Finalize()


def too_few_threads():
    import mpi4py

    mpi4py.rc.thread_level = "funneled"
    from mpi4py import MPI  # noqa: F401

    try:
        atoll.connect()
    except atoll.Error as error:
        return str(error)


def forks():
    group = atoll.connect()
    if (child := os.fork()) == 0:
        sys.exit(0)
    return os.waitpid(child, 0)[1], total(group)


def one_raises():
    group = atoll.connect()
    group.barrier()
    if RANK == 1:
        raise ValueError("the peer's own fault")
    if RANK == 2:
        signal.pause()
    try:
        group.barrier()
    except atoll.PeerLost:
        return "lost"


def one_is_killed():
    group = atoll.connect()
    group.barrier()
    if RANK == 1:
        die()
    total(group)


def one_freezes():
    if sys.argv[3] == "mpi4py":
        from mpi4py import MPI  # noqa: F401
    group = atoll.connect()
    group.barrier()
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        total(group)
    except atoll.PeerLost:
        group.heal()
    return total(group)


def one_ends_late():
    with atoll.connect() as group:
        group.barrier()
    if RANK == 1:
        time.sleep(2 * float(sys.argv[3]))
    return "ended"


def the_sender_computes():
    group = atoll.connect()
    group.barrier()
    if RANK == 0:
        group.send(np.ones(ONE_FRAME, "f4"), to=int(group.rank == 0))
        mark("sent")
        wait_until("received")
        return "sent"
    wait_until("sent")
    received = group.recv(source=int(group.rank == 0))
    mark("received")
    return int(received.sum())


def natively():
    with atoll.connect() as group:
        return native_calls.check_all(group)


def one_gives_up():
    with atoll.connect() as group:
        return native_calls.give_up_and_go_on(group)


def one_freezes_in_a_native_call():
    group = atoll.connect()
    x = np.zeros(MANY_FRAMES, "f4")
    group.allreduce(x, out=x, algorithm="native")
    if RANK == 1:
        # MPI is the first to read this array, and stops the process when it does.
        libc = ctypes.CDLL(None)
        pages = mmap.mmap(-1, x.nbytes)
        x = np.frombuffer(pages, "f4")
        stop = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: os.kill(os.getpid(), signal.SIGSTOP))
        libc.signal(signal.SIGSEGV, stop)
        libc.mprotect(ctypes.c_void_p(x.ctypes.data), x.nbytes, 0)
    group.allreduce(x, algorithm="native")


def one_waits():
    group = atoll.connect()
    group.barrier()
    if RANK == 0:
        time.sleep(1)
        mark("asleep")
        wait_until("measured")
    else:
        report(os.getpid())
    group.barrier()


report(globals()[sys.argv[1]]())
