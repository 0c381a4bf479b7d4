"""States and pickles from every earlier release load."""

import copy
import io
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

import streammetrics as sm
from tests.helpers import ROOT, assert_close
from tests.kinds import ACCUMULATOR_FACTORIES, make_update_arguments, make_updated_accumulator
from tests.stored.write import METRIC_FACTORIES, MORE_METRIC_FACTORIES, unpickle_from_tensor

pytestmark = pytest.mark.filterwarnings("ignore:The scores were binned")


def parametrize_stored_entries(pattern):
    """Parametrize a test with each entry of each file that matches `pattern`."""
    files = sorted((ROOT / "tests" / "stored").glob(pattern))
    entries = ((file, name, entry) for file in files for name, entry in torch.load(file, weights_only=True).items())
    return pytest.mark.parametrize(
        ("name", "entry"), [pytest.param(name, entry, id=f"{file.stem}-{name}") for file, name, entry in entries]
    )


def check_scores(result, expected):
    scores = result.to_dict(per_class=True)
    assert_close([scores[key] for key in expected], [*expected.values()])


@parametrize_stored_entries("format-?.pt")
def test_stored_accumulators_load(name, entry):
    loaded = [unpickle_from_tensor(entry["pickle"]), ACCUMULATOR_FACTORIES[name](), ACCUMULATOR_FACTORIES[name]()]
    loaded[1].load_state_dict(entry["total"])
    loaded[2].load_state_dict(entry["local"])
    for metric in loaded:
        check_scores(metric.compute(), entry["scores"])


@parametrize_stored_entries("format-?-compat*.pt")
def test_stored_compat_metrics_load_and_resume(name, entry):
    make_metric = (METRIC_FACTORIES | MORE_METRIC_FACTORIES)[name]
    loaded = [unpickle_from_tensor(entry["pickle"]), make_metric(), make_metric()]
    loaded[1].load_state_dict(entry["total"])
    loaded[2].load_state_dict(entry["local"])
    for metric in loaded:
        torch.testing.assert_close(metric.compute(), entry["value"])
        metric(*make_update_arguments(name, range(30, 40))[0])
        metric.update(*make_update_arguments(name, range(40, 50))[0])
        torch.testing.assert_close(metric.compute(), entry["value after 50 rows"])


@parametrize_stored_entries("format-?-results.pt")
def test_stored_results_load(name, entry):
    for result in (unpickle_from_tensor(entry["unread"]), unpickle_from_tensor(entry["read"])):
        check_scores(result, entry["scores"])
        assert "<table>" in result._repr_html_()
    assert "<table>" in unpickle_from_tensor(entry["report"])._repr_html_()


def test_missing_setting_loads_as_its_default():
    old_metric = sm.Window(sm.Binary(), 2)
    old_metric.update([1, 0], [1, 1])
    settings = copy.deepcopy(old_metric._definition.settings.values)
    del settings["accumulator"]["per_sample"]
    old_metric._definition.settings.values = settings
    new_metric = sm.Window(sm.Binary(), 2)
    new_metric.load_state_dict(old_metric.state_dict())
    assert new_metric.compute().recall() == 0.5
    with pytest.raises(ValueError, match="per_sample is False in one and True"):
        sm.Window(sm.Binary(per_sample=True), 2).load_state_dict(old_metric.state_dict())


@pytest.mark.parametrize("kind", ACCUMULATOR_FACTORIES)
def test_pickled_result_references_no_internal_class(kind):
    class CheckingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            assert "streammetrics" not in module or name == "open_result"
            return super().find_class(module, name)

    result = make_updated_accumulator(kind, range(30)).compute()
    assert str(CheckingUnpickler(io.BytesIO(pickle.dumps(result))).load()) == str(result)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_format_1_distributed_checkpoints_load(tmp_path):
    """`dcp.load` rejects a checkpoint that lacks any key of the accumulator's current state dict."""
    entries = torch.load(ROOT / "tests" / "stored" / "format-1.pt", weights_only=True)
    dcp.save({name: entry["total"] for name, entry in entries.items()}, checkpoint_id=tmp_path)
    metrics = {name: ACCUMULATOR_FACTORIES[name]() for name in entries}
    dcp.load(metrics, checkpoint_id=tmp_path)
    for name, entry in entries.items():
        check_scores(metrics[name].compute(), entry["scores"])


REPLACEMENT_FACTORIES = {
    "position among numerals": lambda: sm.Multiclass(list("12345"), ignore_index="2"),
    "logit threshold 0": lambda: sm.Binary(scores="raw", threshold=-math.inf),
    "window of logit thresholds": lambda: sm.Window(sm.Multilabel(2, scores="raw", threshold=[0, math.inf]), 3),
}


@parametrize_stored_entries("format-?-rejected-settings.pt")
def test_states_with_now_rejected_settings_load(name, entry):
    loaded = copy.copy(unpickle_from_tensor(entry["pickle"]))
    check_scores(loaded.compute(), entry["scores"])
    metric = REPLACEMENT_FACTORIES.get(name, lambda: loaded)()
    metric.load_state_dict(entry["state"])
    check_scores(metric.compute(), entry["scores"])


def test_ambiguous_ignore_index_error_suggests_class_name():
    with pytest.raises(ValueError, match="which a stored state means, pass '2'"):
        sm.Multiclass(list("12345"), ignore_index=1)
