"""state.json. Files of both formats exist on users' disks, so every later release must read those here.

Release 0.1.0 wrote `cluster/released_state.json` and `states/format_1_released_memory.json`.
"""

import json
from contextlib import closing
from pathlib import Path

import pytest

from shoal.common.errors import SetupError
from shoal.scheduler.desired_state import (
    AdapterRef,
    ClusterState,
    DesiredState,
    NamedBy,
    PoolKind,
    PoolState,
    RetiredPool,
    Update,
    UpdateStage,
    WeightsRef,
    WorkerModel,
)
from shoal.scheduler.state_file import StateFile

STATES = Path(__file__).with_name("states")
FORMAT_1 = json.loads((STATES / "format_1_released_memory.json").read_bytes())
FORMAT_2 = json.loads((STATES / "format_2.json").read_bytes())
CHECKPOINT, TRAINED = "c64e7ebee925b3c16ed3f1b7396c3d1a", "4955ad0b72181cdd6d24f9f6862ba284"


@pytest.fixture
def file(tmp_path):
    with closing(StateFile(tmp_path / "new" / "folder")) as file:
        yield file


def read(file, saved):
    file.path.write_text(json.dumps(saved))
    return file.read()


def test_format_2_is_read_and_written_as_it_was_and_unknown_fields_are_ignored(file):
    assert file.read() == ClusterState()
    state = read(file, FORMAT_2 | {"of_a_later_release": 1})
    chat, v2 = state.pools
    assert chat.desired.named_adapters == {"sql": AdapterRef("sql", "/adapters/sql", "d2")}
    assert (chat.retiring, chat.model.mask_token_id, chat.desired.updating) == (True, 0, True)
    assert v2.model == WorkerModel("./embedder", "/models/embedder", PoolKind.EMBEDDER)
    assert (state.moved_names, state.retired) == ({"search": "v2"}, (RetiredPool("v1", "ff", "f2"),))
    file.write(state)
    assert json.loads(file.path.read_text()) == FORMAT_2
    assert sorted(each.name for each in file.path.parent.iterdir()) == ["lock", "state.json"]


@pytest.mark.parametrize(
    ("released", "source", "paused", "limits"),
    [
        (
            STATES.parents[1] / "cluster" / "released_state.json",
            "/tmp/models/step-7",
            False,
            {"max_running": 5},
        ),
        (STATES / "format_1_released_memory.json", "/models/步 7", True, FORMAT_1["limits"]),
    ],
)
def test_format_1_becomes_one_pool_and_is_kept_for_the_way_back(file, released, source, paused, limits):
    file.path.write_bytes(released.read_bytes())
    state = file.read()
    desired = DesiredState(CHECKPOINT, WeightsRef(source, TRAINED, "step-7"), paused, paused, limits)
    assert state.pools == (PoolState("", NamedBy.WORKER, desired),)
    assert (state.new_pools.paused, state.new_pools.limits, state.new_pools.checkpoint) == (
        paused,
        limits,
        "",
    )
    assert file.path.read_bytes() == released.read_bytes()

    file.write(ClusterState())
    file.write(state)
    assert (json.loads(file.path.read_text())["format"], file.read()) == (2, state)
    assert file.path.with_name("state.format-1.json").read_bytes() == released.read_bytes()


def test_format_1_keeps_its_unfinished_update(file):
    update = {"stage": "returning", "away_from": {"source": "/new", "fingerprint": "cc", "version": "step-8"}}
    [pool] = read(file, FORMAT_1 | {"update": update}).pools
    assert pool.desired.update == Update(UpdateStage.RETURNING, WeightsRef("/new", "cc", "step-8"))


def test_format_1_is_not_replaced_unless_its_copy_was_written(file):
    state = read(file, FORMAT_1)
    file.path.with_name("state.format-1.new").mkdir()
    with pytest.raises(SetupError, match="cannot write"):
        file.write(state)
    assert json.loads(file.path.read_text()) == FORMAT_1


def test_damage_is_named_by_its_field_in_one_line(file):
    with pytest.raises(SetupError, match=r"damaged \(weights\.source: [^\n]*\); restore it"):
        read(file, FORMAT_1 | {"weights": {"source": 7}})


@pytest.mark.parametrize("saved", [FORMAT_1, FORMAT_2])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_reads_the_same(file, saved, encoding):
    wanted = read(file, saved)
    file.path.write_text(json.dumps(saved, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert file.read() == wanted


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        json.dumps(FORMAT_1)[:40],
        json.dumps({"format": 2}),
        *(
            json.dumps(FORMAT_1 | change)
            for change in (
                {"paused": "no"},
                {"paused": False},
                {"weights": {}},
                {"update": {"stage": "sideways", "away_from": FORMAT_1["weights"]}},
                {"limits": {"max_running": 0}},
                {"limits": {"max_running": "4"}},
                {"limits": {"speed": 1}},
            )
        ),
        *(
            json.dumps(FORMAT_2 | change)
            for change in (
                {"pools": []},
                {"pools": FORMAT_2["pools"] * 2},
                {"pools": FORMAT_2["pools"][:1], "moved_names": {}},
                {"moved_names": {"search": "v1"}},
                {"new_pools": FORMAT_2["new_pools"] | {"released": True}},
            )
        ),
    ],
)
def test_a_damaged_file_is_a_clear_error_and_is_left_alone(file, content):
    file.path.write_text(content)
    with pytest.raises(SetupError, match=r"state\.json is damaged .*delete it"):
        file.read()
    assert file.path.read_text() == content


def test_a_later_format_is_refused_by_its_number(file):
    with pytest.raises(SetupError, match="has format 3"):
        read(file, {"format": 3})


def test_a_write_that_fails_leaves_the_old_state(file):
    state = read(file, FORMAT_2)
    file.path.with_suffix(".new").mkdir()
    with pytest.raises(SetupError, match="cannot write"):
        file.write(ClusterState())
    assert file.read() == state


def test_two_schedulers_cannot_share_a_folder(file):
    with pytest.raises(SetupError, match="another scheduler"):
        StateFile(file.path.parent)
