"""The graphs and their weights, with no group."""

import pickle
import threading

import networkx as nx
import numpy as np
import pytest

from atoll import topology

BUILT_IN = [
    topology.ring(),
    topology.ring(directed=True),
    topology.exponential(),
    topology.exponential(one_peer=True),
    topology.one_peer(),
    topology.mesh(),
    topology.star(),
    topology.full(),
]


def over_a_period(graph, n):
    product = np.eye(n)
    for step in range(graph.period(n)):
        product = graph.matrix(n, step) @ product
    return product


def random_matrix(n, seed):
    random = np.random.default_rng(seed)
    w = random.random((n, n)) * (random.random((n, n)) < 0.3) + np.roll(np.eye(n), 1, 0) + np.eye(n)
    return w / w.sum(1, keepdims=True)


@pytest.mark.parametrize("graph", BUILT_IN, ids=repr)
def test_a_built_in_graph_keeps_the_mean_and_knows_its_neighbors_at_every_size(graph):
    for n in [*range(1, 14), 24]:
        symmetric = True
        for step in range(graph.period(n)):
            w = graph.matrix(n, step)
            assert w.min() >= 0
            np.testing.assert_allclose([w.sum(0), w.sum(1)], 1, atol=1e-14)
            np.testing.assert_array_equal(w, graph.matrix(n, step + 3 * graph.period(n)))
            symmetric &= np.allclose(w, w.T)
            np.fill_diagonal(w, 0)
            for rank in range(n):
                assert graph.in_neighbors(rank, n, step) == list(np.flatnonzero(w[rank]))
                assert graph.out_neighbors(rank, n, step) == list(np.flatnonzero(w[:, rank]))
        assert graph.is_symmetric(n) == symmetric
        assert graph.is_doubly_stochastic(n)


def test_one_peer_gives_the_exact_mean_with_one_partner_a_step():
    graph = topology.one_peer()
    for n in range(2, 65):
        assert graph.period(n) <= 2 * np.log2(n) + 1
        np.testing.assert_allclose(over_a_period(graph, n), 1 / n, atol=1e-15)
        for step in range(graph.period(n)):
            w = graph.matrix(n, step)
            np.testing.assert_array_equal(w, w.T)
            assert np.count_nonzero(w, axis=1).max() == 2


def test_a_thousand_peers_fit():
    for graph in BUILT_IN:
        assert 900 in graph.out_neighbors(graph.in_neighbors(900, 1000, 2)[0], 1000, 2)
    assert topology.one_peer().spectral_gap(1000) == 1
    gap = 2 / 3 * (1 - np.cos(2 * np.pi / 1000))
    assert topology.ring().spectral_gap(1000) == pytest.approx(gap)


def test_the_spectral_gap_is_that_of_the_eigenvalues():
    cases = [(graph, n) for graph in BUILT_IN for n in (2, 6, 13, 16)]
    cases += [(topology.from_matrix(random_matrix(n, n)), n) for n in (3, 7, 20)]
    cases += [(topology.from_function(random_matrix, period=3), 9)]
    for graph, n in cases:
        second = np.sort(np.abs(np.linalg.eigvals(over_a_period(graph, n))))[-2]
        expected = 1 if second < 1e-12 else 1 - second ** (1 / graph.period(n))
        assert graph.spectral_gap(n) == pytest.approx(expected, abs=1e-9), (graph, n)
    assert topology.from_function(lambda n, step: np.eye(n)).spectral_gap(4) == 0


@pytest.mark.parametrize(
    ("w", "reason"),
    [
        ([[0.5, 0.5]], "not square"),
        ([[1], [0.5, 0.5]], "square matrix"),
        ([1], "square matrix"),
        ([[0.5, np.nan], [0.5, 0.5]], r"not finite: W\[0\]\[1\]"),
        ([[1.5, -0.5], [0.5, 0.5]], "negative"),
        ([[0.5, 0.5], [0.5, 0.4]], "row 1 sums to 0.9"),
        (np.eye(3), "disconnected.* rank 0 never reach rank 1"),
        ([[1, 0], [0.5, 0.5]], "disconnected.* rank 1 never reach rank 0"),
        (np.roll(np.eye(3), 1, 0), "periodic.* 3 turns"),
    ],
)
def test_a_matrix_that_cannot_reach_consensus_is_refused_with_the_reason(w, reason):
    with pytest.raises(ValueError, match=reason):
        topology.from_matrix(w)


def test_bad_sizes_ranks_and_steps_are_refused():
    fixed = topology.from_matrix(np.full((3, 3), 1 / 3, np.float32))
    np.testing.assert_allclose(fixed.matrix(3).sum(1), 1, atol=1e-15, rtol=0)
    for call, reason in [
        (lambda: fixed.matrix(4), "for 3 peers, not 4"),
        (lambda: fixed.among([2, 1]), "rising order"),
        (lambda: topology.ring().matrix(0), "at least 1 peer"),
        (lambda: topology.ring().matrix(3, -1), "step must be at least 0"),
        (lambda: topology.ring().in_neighbors(3, 3), "no rank 3"),
        (lambda: topology.from_function(lambda n, step: [[1]]).matrix(2), "1 rows"),
        (lambda: topology.from_function(lambda n, step: np.eye(n), 2).matrix(2), "disconnected"),
        (lambda: topology.from_networkx(nx.path_graph(3, nx.DiGraph)), "disconnected"),
        (lambda: topology.from_networkx(nx.Graph()), "empty"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call()


def test_networkx_graphs_get_metropolis_weights_unless_they_bring_their_own():
    def matrix(g):
        return topology.from_networkx(g).matrix(len(g))

    np.testing.assert_allclose(matrix(nx.grid_2d_graph(2, 3)), topology.mesh().matrix(6))
    np.testing.assert_allclose(matrix(nx.Graph([(2, 0), (1, 0)])), topology.star().matrix(3))
    one_way = topology.ring(directed=True).matrix(5)
    np.testing.assert_allclose(matrix(nx.cycle_graph(5, nx.DiGraph)), one_way)
    w = random_matrix(6, 0)
    np.testing.assert_allclose(matrix(nx.from_numpy_array(w.T, create_using=nx.DiGraph)), w)
    club = topology.from_networkx(nx.karate_club_graph())
    assert club.is_symmetric(34) and club.is_doubly_stochastic(34)


def test_among_turns_paths_through_the_lost_into_edges():
    w = random_matrix(7, 1)
    kept, lost = [0, 2, 3, 6], [1, 4, 5]
    through = np.linalg.solve(np.eye(3) - w[np.ix_(lost, lost)], w[np.ix_(lost, kept)])
    expected = w[np.ix_(kept, kept)] + w[np.ix_(kept, lost)] @ through
    np.testing.assert_allclose(topology.from_matrix(w).among(kept).matrix(4), expected)

    leaves = topology.from_networkx(nx.star_graph(4)).among([1, 2, 3, 4])
    assert leaves.is_symmetric(4) and leaves.spectral_gap(4) > 0
    swap = topology.from_matrix([[0, 0.5, 0.5], [1, 0, 0], [0, 1, 0]]).among([0, 1])
    np.testing.assert_allclose(swap.matrix(2), 0.5)


def test_a_function_is_called_once_a_step_and_on_any_thread():
    calls = []

    def weights(n, step):
        calls.append(step)
        return topology.one_peer().matrix(n, step)

    graphs = [topology.from_function(weights, period=3)]
    gaps = []
    thread = threading.Thread(target=lambda: gaps.append(graphs.pop().spectral_gap(3)))
    assert [graphs[0].in_neighbors(1, 3, step) for step in range(6)] == [[0], [2], [0]] * 2
    thread.start()
    thread.join()
    assert (calls, gaps) == ([0, 1, 2], [1])
    with pytest.raises(ZeroDivisionError):
        topology.from_function(lambda n, step: 1 / step).matrix(2)


def test_a_topology_survives_pickling():
    for graph in [*BUILT_IN, topology.from_function(random_matrix)]:
        copy = pickle.loads(pickle.dumps(graph))
        np.testing.assert_array_equal(copy.matrix(5, 1), graph.matrix(5, 1))
