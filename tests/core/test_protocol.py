"""The protocol that every accumulator implements."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import streammetrics as sm
from tests.helpers import assert_close, to_tensor
from tests.kinds import ACCUMULATOR_FACTORIES, compute_score_list, make_updated_accumulator, update_with_rows

for_each_kind = pytest.mark.parametrize("kind", ACCUMULATOR_FACTORIES)
pytestmark = pytest.mark.filterwarnings("ignore:The scores were binned")


def save_and_load(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@for_each_kind
@pytest.mark.parametrize("is_weighted", [False, True])
def test_back_ends_agree(backend, kind, is_weighted, monkeypatch):
    metric = ACCUMULATOR_FACTORIES[kind]()
    for rows in (range(20), range(0), range(20, 50)):
        update_with_rows(metric, kind, rows, is_weighted and rows.start > 0, backend.update)
    actual = compute_score_list(metric)
    monkeypatch.setenv("STREAMMETRICS_BACKEND", "cpu")
    assert_close(
        actual,
        compute_score_list(
            update_with_rows(make_updated_accumulator(kind, range(20)), kind, range(20, 50), is_weighted)
        ),
    )


@for_each_kind
def test_merge_add_and_sum(kind):
    first, second, empty = (make_updated_accumulator(kind, rows) for rows in (range(7), range(7, 40), range(0)))
    first_scores, total_scores = (
        compute_score_list(first),
        compute_score_list(make_updated_accumulator(kind, range(40))),
    )
    assert_close(compute_score_list(sum([empty, second, first])), total_scores)
    assert_close(compute_score_list(first + second), total_scores)
    assert_close(compute_score_list(sum([first]).merge(second)), total_scores)
    assert_close(compute_score_list(first), first_scores)
    assert first.merge(second) is first
    assert_close(compute_score_list(first), total_scores)


@for_each_kind
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda metric: pickle.loads(pickle.dumps(metric))])
def test_copies_are_independent(kind, clone):
    original = make_updated_accumulator(kind, range(10))
    assert_close(
        compute_score_list(update_with_rows(clone(original), kind, range(10, 30))),
        compute_score_list(make_updated_accumulator(kind, range(30))),
    )
    assert_close(compute_score_list(original), compute_score_list(make_updated_accumulator(kind, range(10))))


@for_each_kind
@pytest.mark.parametrize("sync", [True, False])
def test_loading_replaces_and_resumes(kind, sync):
    resumed = make_updated_accumulator(kind, range(50, 55))
    resumed.compute()
    resumed.load_state_dict(save_and_load(make_updated_accumulator(kind, range(25), True).state_dict(sync=sync)))
    assert_close(compute_score_list(resumed), compute_score_list(make_updated_accumulator(kind, range(25), True)))
    assert_close(
        compute_score_list(update_with_rows(resumed, kind, range(25, 40), True)),
        compute_score_list(make_updated_accumulator(kind, range(40), True)),
    )
    assert_close(compute_score_list(pickle.loads(pickle.dumps(resumed))), compute_score_list(resumed))


@for_each_kind
def test_results_are_immutable_and_reset_clears_state(kind):
    metric = make_updated_accumulator(kind, range(30), True)
    result = metric.compute(reset=True)
    scores = result.to_dict(per_class=True)
    assert_close(compute_score_list(metric), compute_score_list(ACCUMULATOR_FACTORIES[kind]()))
    assert_close(
        compute_score_list(update_with_rows(metric, kind, range(5))),
        compute_score_list(make_updated_accumulator(kind, range(5))),
    )
    for result_copy in (result, pickle.loads(pickle.dumps(result))):
        assert_close([*result_copy.to_dict(per_class=True).values()], [*scores.values()])
    assert all(type(value) is float for value in scores.values())
    assert str(result) == result.report() and "<table>" in result._repr_html_()
    assert str(ACCUMULATOR_FACTORIES[kind]().compute())
    with pytest.raises(AttributeError):
        result.skipped = 1


@for_each_kind
def test_updates_continue_after_inference_mode(backend, kind):
    with torch.inference_mode():
        metric = update_with_rows(ACCUMULATOR_FACTORIES[kind](), kind, range(5), update=backend.update)
        metric.reset()
        update_with_rows(metric, kind, range(5), update=backend.update)
    assert_close(
        compute_score_list(update_with_rows(metric, kind, range(5, 9), update=backend.update)),
        compute_score_list(make_updated_accumulator(kind, range(9))),
    )


@for_each_kind
def test_concurrent_updates_are_all_counted(kind):
    metric = ACCUMULATOR_FACTORIES[kind]()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: update_with_rows(metric, kind, range(row, row + 1)), range(60)))
    assert_close(compute_score_list(metric), compute_score_list(make_updated_accumulator(kind, range(60))))


def test_concurrent_large_updates_are_all_counted():
    metric, labels = sm.Multiclass(4), torch.arange(400_000) % 4
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: metric.update(labels, labels), range(100)))
    assert metric.compute().tp.tolist() == [10**7] * 4


def test_merge_error_names_mismatched_setting():
    with pytest.raises(ValueError, match=r"threshold is 0.5 in one and 0.85 in the other"):
        sm.Binary() + sm.Binary(threshold=0.85)
    with pytest.raises(ValueError, match="kind is 'Binary' in one and 'Multiclass'"):
        sm.Binary().merge(sm.Multiclass(2))
    with pytest.raises(ValueError, match=r"accumulator.classes is 3"):
        sm.Window(sm.Multiclass(3), 2).merge(sm.Window(sm.Multiclass(4), 2))
    with pytest.raises(ValueError, match=r"classes\[19\] is 'x' in one and 'y'"):
        sm.Multiclass([*"abcdefghijklmnopqrs", "x"]) + sm.Multiclass([*"abcdefghijklmnopqrs", "y"])
    with pytest.raises(TypeError):
        sm.Binary() + 1


@pytest.mark.parametrize(
    ("corrupt_state", "match"),
    [
        (lambda state: state.update(sm.Multiclass(10).state_dict()), "classes is 10 in one and 5"),
        (lambda state: state.update(format=3), "format 3.*Upgrade"),
        (lambda state: state.clear(), "not a streammetrics state"),
        (lambda state: state.pop("own"), "damaged"),
        (lambda state: state.update(shared=()), "damaged"),
        (lambda state: state.update(shared=(state["shared"][0][:-1],)), "damaged"),
        (lambda state: state.update(shared=(state["shared"][0].bfloat16(),)), "damaged"),
        (lambda state: state["shared"][0][-1].add_(1), "damaged"),
        (lambda state: state.update(position=(9, 9, 9)), "damaged"),
        (lambda state: state.update(settings=None), "damaged"),
    ],
)
def test_rejected_state_dict_leaves_state_unchanged(corrupt_state, match):
    metric = sm.Multiclass(5)
    metric.update([1, 2], [1, 2])
    state = metric.state_dict()
    metric.update([1], [0])
    corrupt_state(state)
    with pytest.raises(ValueError, match=match):
        metric.load_state_dict(state)
    assert metric.compute().n == 3


def test_loaded_totals_add_without_deduplication():
    def make_loaded_metric():
        source, metric = sm.Binary(), sm.Binary()
        source.update([1, 0], [1, 1])
        metric.load_state_dict(source.state_dict())
        return metric

    total = make_loaded_metric()
    assert (
        (total + make_loaded_metric()).compute().n,
        (total + total).compute().n,
        sum([sm.Binary(), total]).compute().n,
    ) == (4, 4, 2)


class BinarySubclass(sm.Binary):
    def __init__(self, note):
        super().__init__(threshold=0.9)
        self.note, self._hidden = note, [note]


def test_subclass_keeps_its_own_attributes():
    metric = BinarySubclass("mine")
    metric.update([0.8, 0.95], [1, 1])
    for clone in (pickle.loads(pickle.dumps(metric)), copy.deepcopy(metric), sum([metric])):
        assert (type(clone), clone.note, clone._hidden, clone.compute().recall()) == (
            BinarySubclass,
            "mine",
            ["mine"],
            0.5,
        )


def test_result_arrays_are_copies():
    metric = sm.Multiclass(2)
    metric.update(to_tensor([0, 1]), to_tensor([0, 1]))
    result = metric.compute()
    result.tp[:] = result.confusion_matrix()[:] = result.f1(None)[:] = 0
    assert result.f1() == 1
