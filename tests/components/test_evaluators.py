import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import cut_tree, linkage

import gcdbench
from gcdbench import InputError
from gcdbench.components.clustering import kmeans, mean_shift, ward
from gcdbench.components.clustering.matching import matched
from gcdbench.components.clustering.semi_supervised import balanced_lloyd, lloyd, seed_centres
from gcdbench.components.evaluators import mean_shift_ward
from gcdbench.core import registry
from support import METHODS, blobs, build, tiny_config

CLUSTERERS = [name for name in registry.names("evaluator") if name != "classifier"]
SEMI_SUPERVISED = ["ss-kmeans", "balanced-ss-kmeans"]


def assign(name, rows, labels, clusters):
    return build("evaluator", name).assign(rows, labels, clusters, np.random.default_rng(0))


@pytest.mark.slow
@pytest.mark.parametrize("method", [*METHODS, "frozen"])
def test_every_evaluator_works_on_one_training_or_is_refused_at_validation(method, out):
    has_classifier = method in ("simgcd", "legogcd", "sptnet", "hyp-simgcd", "debgcd", "protogcd")
    fitting = CLUSTERERS + ["classifier"] * has_classifier
    outcome = gcdbench.run(tiny_config(method=method, grid={"evaluator": fitting}), out)
    assert [record.spec["evaluator"]["name"] for record in outcome.records] == fitting
    assert len({record.training for record in outcome.records}) == 1
    if not has_classifier:
        with pytest.raises(InputError, match=f"reads logits, which the method '{method}' does not give"):
            gcdbench.plan(tiny_config(method=method, evaluator="classifier"), out)


@pytest.mark.parametrize("name", SEMI_SUPERVISED)
def test_labelled_rows_stay_with_their_class_even_when_far_from_it(name):
    rows, labels, truth = blobs()
    labels[(truth == 5).nonzero()[0]] = 0
    assert torch.equal(assign(name, rows, labels, 6)[labels >= 0], labels[labels >= 0])


@pytest.mark.parametrize("name", CLUSTERERS)
@pytest.mark.parametrize(("lost", "kept"), [([1], 0), ([0, 1], 0), ([1], 1)])
def test_a_known_class_with_one_labelled_row_or_none_is_still_found(lost, kept, name):
    rows, labels, truth = blobs()
    labels[torch.isin(labels, torch.tensor(lost)).nonzero()[kept:]] = -1
    assert matched(truth.numpy(), assign(name, rows, labels, 6).numpy()).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CLUSTERERS)
@pytest.mark.parametrize("clusters", [1, 3, 6])
def test_identical_rows_leave_clusters_empty_without_failing(name, clusters):
    assignments = assign(name, torch.ones(6, 4), torch.tensor([0, -1, -1, -1, -1, -1]), clusters)
    assert len(assignments) == 6
    assert set(assignments.tolist()) <= set(range(clusters))


@pytest.mark.parametrize("name", registry.names("evaluator"))
def test_new_rows_join_the_cluster_of_their_class(name):
    rows, labels, truth = blobs(240)
    assignments = assign(name, rows[:120], labels[:120], 6)
    new = build("evaluator", name).assign_new(rows[120:], rows[:120], assignments)
    assert matched(truth.numpy(), torch.cat([assignments, new]).numpy()).all()


def test_new_centres_are_drawn_by_squared_distance():
    points, labels = torch.tensor([[0.0], [1.0], [3.0]]), torch.tensor([0, -1, -1])
    random = np.random.default_rng(0)
    draws = torch.stack([seed_centres(points, labels, 3, random)[:, 0] for _ in range(500)])
    assert (draws[:, 1] == 3).float().mean() == pytest.approx(0.9, abs=0.04)
    assert (draws.sort().values == points[:, 0]).all()


def plain_balancing(points, labels, centres, rounds):
    distances, free = torch.cdist(points, centres), (labels < 0).nonzero().flatten().tolist()
    room = [max(0, -(-len(points) // len(centres)) - int((labels == c).sum())) for c in range(len(centres))]
    cluster_of = {row: int(distances[row].argmin()) for row in free}
    for _ in range(rounds):
        members = [[row for row in free if cluster_of[row] == c] for c in range(len(centres))]
        with_room = [c for c, rows in enumerate(members) if len(rows) < room[c]]
        for c, rows in enumerate(members):
            for _, row in sorted((distances[row, c], row) for row in rows)[room[c] :]:
                cluster_of[row] = min((distances[row, other], other) for other in with_room)[1]
    return [cluster_of.get(row, int(label)) for row, label in enumerate(labels)]


@given(st.integers(0, 10**6), st.integers(3, 8), st.floats(0.1, 0.7))
def test_balancing_equals_a_plain_loop_even_where_a_class_overflows(seed, clusters, labelled_share):
    torch.manual_seed(seed)
    points = torch.randn(40, 3, dtype=torch.float64)
    labels = torch.where(torch.arange(40) < 40 * labelled_share, torch.arange(40).remainder(4) // 3, -1)
    centres = seed_centres(points, labels, clusters, np.random.default_rng(seed))
    first_phase = list(balanced_lloyd(points, labels, centres, iterations=4, tolerance=0))[:4]
    for rounds, result in enumerate(first_phase):
        assert result.assignments.tolist() == plain_balancing(points, labels, centres, rounds)
        assert torch.equal(result.centres[:2], centres[:2])
        centres = result.centres


@given(st.integers(0, 10**6), st.integers(2, 80), st.integers(1, 6), st.integers(0, 20))
def test_ward_equals_scipys_at_every_cut(seed, count, width, copies):
    torch.manual_seed(seed)
    points = torch.randn(count, width, dtype=torch.float64)
    points = torch.cat([points, points[torch.randint(count, (copies,))]])[torch.randperm(count + copies)]
    tree, counts = ward.ward_tree(points), range(1, count + 1)
    expected = cut_tree(linkage(points.numpy(), "ward"))[:, ::-1].T
    for clusters in counts:
        assert tree.cut(clusters).tolist() == expected[clusters - 1].tolist()


def test_ward_and_the_neighbour_search_do_not_depend_on_their_chunks(monkeypatch):
    points = F.normalize(torch.randn(300, 32))
    monkeypatch.setattr(ward, "_CPU_TILE", 47)
    monkeypatch.setattr(mean_shift, "_PRODUCTS_AT_ONCE", 2000)
    expected = cut_tree(linkage(points.numpy(), "ward"), 17).flatten()
    assert ward.ward_tree(points).cut(17).tolist() == expected.tolist()
    assert torch.equal(
        mean_shift.nearest_rows(points, points, 8), torch.cdist(points, points).argsort()[:, 1:9]
    )


def test_ward_ends_on_points_that_differ_by_rounding_alone():
    points = torch.eye(3)[torch.arange(90) % 3] + 1e-7 * torch.randn(90, 3)
    assert ward.ward_tree(points).cut(3).tolist() == [0, 1, 2] * 30


@pytest.mark.parametrize(
    ("scores", "rounds", "winner"),
    [([0.5, 0.4, 0.6, 0.5, 0.5], 5, 2), ([0.5, 0.5, 0.4], 3, 1), ([step / 20 for step in range(20)], 20, 19)],
    ids=["a gain resets the patience", "the later wins a tie", "it never stops by itself"],
)
def test_mean_shift_stops_and_chooses_by_the_labelled_score(scores, rounds, winner, monkeypatch):
    seen = []

    def scripted(labels, assignments):
        seen.append(assignments)
        return scores[len(seen) - 1]

    monkeypatch.setattr(mean_shift_ward, "labelled_accuracy", scripted)
    rows, labels, _ = blobs()
    assert assign("mean-shift-ward", rows, labels, 6) is seen[winner]
    assert len(seen) == rounds


@pytest.mark.parametrize("seed", range(5))
def test_the_devices_kmeans_equals_scikit_learns(seed):
    points = blobs(300, spread=0.5)[0].double()
    ours, theirs = kmeans.device_kmeans(points, 9, seed, 3, 300), kmeans.kmeans(points, 9, seed, 3, 300)
    torch.testing.assert_close(tuple(ours), tuple(theirs))


def test_the_inertia_is_the_plain_sum_of_squares(monkeypatch):
    monkeypatch.setattr(kmeans, "_ROWS_AT_ONCE", 7)
    rows, labels, _ = blobs(spread=0.5)
    centres = torch.randn(6, 6)
    for result in lloyd(rows, labels, centres, iterations=3):
        assert result.inertia == pytest.approx(
            float((rows - centres[result.assignments]).square().sum()), rel=1e-5
        )
        centres = result.centres
