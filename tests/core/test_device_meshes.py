"""Synchronization on a 2 x 2 device mesh of gloo processes."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler

import streammetrics as sm
from streammetrics import compat
from tests.helpers import assert_close
from tests.kinds import (
    ACCUMULATOR_FACTORIES,
    LABELS,
    SCORES,
    compute_score_list,
    make_update_arguments,
    make_updated_accumulator,
    update_with_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore:The scores were binned")
ROW_COUNT = 199


def create_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "model"))


def make_loader(mesh, row_count=ROW_COUNT):
    sampler = DistributedSampler(range(row_count), 2, mesh["dp"].get_local_rank(), shuffle=False)
    return DataLoader(range(row_count), 16, sampler=sampler)


@pytest.mark.ranks(4)
def test_parallel_layouts_are_inferred(tmp_path):
    mesh = create_mesh()
    loader, model_rank = make_loader(mesh), mesh["model"].get_local_rank()
    expected = sm.Multiclass(5, class_dim=-1)
    expected.update(SCORES[:ROW_COUNT], LABELS[:ROW_COUNT])
    tokens_by_layout = {
        "tensor": slice(None),
        "context": slice(3 * model_rank, 3 * model_rank + 3),
        "pipeline": slice(None) if model_rank else None,
    }
    for layout, tokens in tokens_by_layout.items():
        metric, resumed = sm.Multiclass(5, class_dim=-1), sm.Multiclass(5, class_dim=-1)
        metric.drop_padding(loader), resumed.drop_padding(loader)
        for index, rows in enumerate(loader):
            if index == 4:
                dcp.save({"metric": metric}, checkpoint_id=tmp_path / layout)
                dcp.load({"metric": resumed}, checkpoint_id=tmp_path / layout)
            for accumulator in ([metric, resumed] if index >= 4 else [metric]) if tokens else []:
                accumulator.update(SCORES[rows, tokens], LABELS[rows, tokens])
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            resumed.load_state_dict(resumed.state_dict())
            for accumulator in (metric, resumed):
                assert_close(accumulator.compute().confusion_matrix(), expected.compute(sync=False).confusion_matrix())


@pytest.mark.ranks(4)
def test_replicas_are_deduplicated_for_each_kind():
    loader = make_loader(create_mesh())
    for kind, make_accumulator in ACCUMULATOR_FACTORIES.items():
        metric = make_accumulator()
        metric.drop_padding(loader)
        for rows in loader:
            update_with_rows(metric, kind, rows.tolist())
        if kind in {
            "mean",
            "grouped binary bins",
            "multiclass calibration",
            "discovered grouped collection",
        }:  # Their states prove nothing.
            with pytest.raises(ValueError, match="set_process_group"):
                metric.compute()
            continue
        for _ in range(2):
            assert_close(
                compute_score_list(metric),
                compute_score_list(make_updated_accumulator(kind, range(ROW_COUNT)), sync=False),
                1e-9,
            )
            metric.load_state_dict(metric.state_dict())


@pytest.mark.ranks(4)
def test_ambiguous_replicas_raise_or_warn(rank):
    mesh, metric = create_mesh(), sm.Binary()
    metric.drop_padding(loader := make_loader(mesh, 7))
    metric.update([1] * len(loader.sampler), [1] * len(loader.sampler))
    for synchronize in (metric.compute, metric.state_dict):
        with pytest.raises(ValueError, match=r"Ranks \[0, 1\] read the same shard.*set_process_group"):
            synchronize()
    assert metric.compute(group=mesh["dp"]).n == 7 and metric.compute(group=dist.group.WORLD).n == 14

    only_one_shard_is_equal = sm.Multiclass(5)
    only_one_shard_is_equal.drop_padding(make_loader(mesh, 200))
    update_with_rows(only_one_shard_is_equal, "multiclass", range(100 if rank < 3 else 90))
    with pytest.raises(ValueError, match="set_process_group"):
        only_one_shard_is_equal.compute()

    without_loader = make_updated_accumulator("multiclass", range(mesh["dp"].get_local_rank(), 200, 2))
    with pytest.warns(UserWarning, match=rf"Ranks \[{rank // 2 * 2}, .\] hold .* 2 times.*set_process_group"):
        assert without_loader.compute().n == 400


@pytest.mark.ranks(4)
def test_process_group_survives_copies_and_checkpoints(rank, tmp_path):
    mesh = create_mesh()
    rows = range(mesh["dp"].get_local_rank(), ROW_COUNT, 2)
    kinds = ("multiclass", "binary curves", "mean", "plain collection")
    metrics, resumed = (
        {kind: make_updated_accumulator(kind, rows) for kind in kinds},
        {kind: ACCUMULATOR_FACTORIES[kind]() for kind in kinds},
    )
    for metric in (*metrics.values(), *resumed.values()):
        metric.set_process_group(mesh["dp"])
    if rank == 3:  # Float sums on a GPU differ among replicas in their last bits.
        metrics["mean"].update(0.5, weight=1e-13)
    dcp.save(metrics, checkpoint_id=tmp_path / "groups")
    dcp.load(resumed, checkpoint_id=tmp_path / "groups")
    for kind, metric in metrics.items():
        for clone in (metric, resumed[kind], copy.copy(metric), copy.deepcopy(metric)):
            assert_close(
                compute_score_list(clone),
                compute_score_list(make_updated_accumulator(kind, range(ROW_COUNT)), sync=False),
                1e-9,
            )
    assert metrics["plain collection"]["loss"].compute().n == ROW_COUNT
    with pytest.warns(UserWarning, match="same counts"):
        assert pickle.loads(pickle.dumps(metrics["multiclass"])).compute().n == 2 * ROW_COUNT

    metric = metrics["multiclass"]
    for accumulator in (sm.Window(metric, 3), metric):
        accumulator.reset()
        assert update_with_rows(accumulator, "multiclass", rows).compute().n == ROW_COUNT
    if mesh["model"].get_local_rank() == 0:
        dcp.save({"metric": metric}, checkpoint_id=tmp_path / "subgroup", process_group=mesh["dp"].get_group())
    dist.barrier()
    dcp.load({"metric": (loaded := ACCUMULATOR_FACTORIES["multiclass"]())}, checkpoint_id=tmp_path / "subgroup")
    assert loaded.compute().n == ROW_COUNT
    with pytest.raises(ValueError, match=r"2 dimensions.*mesh\[\"dp\"\]"):
        metric.set_process_group(mesh)

    collection = compat.MetricCollection({"counts": compat.MulticlassStatScores(5, average="micro")})
    collection.set_process_group(mesh["dp"])
    collection.update(*make_update_arguments("multiclass", rows)[0])
    assert collection.clone().compute()["counts"][-1] == ROW_COUNT


@pytest.mark.ranks(4)
def test_persistent_local_states_need_sync_context(rank, tmp_path):
    metric, resumed = (compat.BinaryStatScores() for _ in range(2))
    metric.persistent(True), resumed.persistent(True)
    metric.update(torch.ones(10 * rank + 10), torch.ones(10 * rank + 10))
    resumed.load_state_dict(metric.state_dict())
    assert resumed.compute()[-1] == 100
    dcp.save({"metric": metric}, checkpoint_id=tmp_path / "share")
    dcp.load({"metric": resumed}, checkpoint_id=tmp_path / "share")
    with pytest.raises(ValueError, match=r"only the counts of rank \d.*sync_context"):
        resumed.compute()
    resumed.reset()
    with metric.sync_context():
        dcp.save({"metric": metric}, checkpoint_id=tmp_path / "total")
    dcp.load({"metric": resumed}, checkpoint_id=tmp_path / "total")
    assert resumed.compute()[-1] == 100
