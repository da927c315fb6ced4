"""Keras on JAX and on PyTorch. On TensorFlow, test_frameworks.py runs the same cases."""

import pytest

from harness import wait_for
from workers import Worker, cases_of

CASES = cases_of("keras_cases")
# Compiling is slow, so JAX leaves out those in which no code of its own has a part, or that the
# shared cases cover.
NEUTRAL = (
    "zeno_leaves_out_a_faulty_peer",
    "early_stopping_ends_all_peers_with_one_model",
    "uneven_epochs_do_not_hang",
    "a_saved_model_has_a_plain_optimizer",
    "what_cannot_work_is_refused",
)


@pytest.fixture(scope="module")
def workers():
    made = {
        name: Worker(hidden="tensorflow", KERAS_BACKEND=name, JAX_DISABLE_MOST_OPTIMIZATIONS="1")
        for name in ("jax", "torch")
    }
    yield made
    for worker in made.values():
        worker.stop()


@pytest.mark.parametrize(
    ("backend", "case"),
    [("torch", case) for case in CASES] + [("jax", case) for case in CASES if case not in NEUTRAL],
)
def test_fit_and_loops(workers, backend, case):
    workers[backend].call("keras_cases", f"check_{case}")


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_the_shared_cases(workers, backend):
    failures = workers[backend].call("framework_cases", "failures", "keras")
    assert not failures, failures


@pytest.mark.parametrize("strategy", ["DataParallel", "DiLoCo"])
def test_a_peer_on_another_back_end_joins_in_the_middle_of_an_epoch(
    workers, serve, tmp_path, strategy
):
    arguments = "keras_cases", "meet", str(serve().invite), strategy, str(tmp_path)
    workers["torch"].start(*arguments, False)
    wait_for((tmp_path / "begun").exists, "the first peer's steps")
    workers["jax"].start(*arguments, True)
    first, late = workers["torch"].result(), workers["jax"].result()
    assert late["kernel"] == first["kernel"]
    assert late["iterations"] == first["iterations"]
    assert late["came_at"] > 0 and late["contributors"] == 2
    assert late["epoch_ends"] == [end for end in first["epoch_ends"] if end > late["came_at"]]
    assert late["last_loss"] == first["last_loss"]
