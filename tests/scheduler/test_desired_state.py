import json
from contextlib import closing
from dataclasses import replace

import pytest

from shoal.common.errors import SetupError
from shoal.scheduler.desired_state import (
    INITIAL_STATE,
    DesiredState,
    StateFile,
    Update,
    UpdateStage,
    WeightsRef,
)

# Files of this format exist on users' disks. Every later release must read it.
FORMAT_1 = {
    "format": 1,
    "checkpoint": "aa",
    "weights": {"source": "/models/步 7", "fingerprint": "bb", "version": "step-7"},
    "paused": True,
    "released": True,
    "limits": {"max_running": 4, "batch_wait_timeout": 0.5},
}
STATE = DesiredState("aa", WeightsRef("/models/步 7", "bb", "step-7"), True, True, FORMAT_1["limits"])


@pytest.fixture
def file(tmp_path):
    with closing(StateFile(tmp_path / "new" / "folder")) as file:
        yield file


def test_a_state_is_written_in_format_1_and_read_back(file):
    assert file.read() == INITIAL_STATE
    file.write(STATE)
    assert (json.loads(file.path.read_text()), file.read()) == (FORMAT_1, STATE)


def test_a_state_that_was_read_is_written_as_it_was_and_unknown_fields_are_ignored(file):
    file.path.write_text(json.dumps(FORMAT_1 | {"of_a_later_release": 1}))
    file.write(file.read())
    assert file.path.read_text() == json.dumps(FORMAT_1, indent=2)


def test_damage_is_named_by_its_field_in_one_line(file):
    file.path.write_text(json.dumps(FORMAT_1 | {"weights": {"source": 7}}))
    with pytest.raises(SetupError, match=r"damaged \(weights\.source: [^\n]*\); restore it"):
        file.read()


def test_an_unfinished_update_is_saved_with_it(file):
    file.write(
        state := replace(STATE, update=Update(UpdateStage.RETURNING, WeightsRef("/new", "cc", "step-8")))
    )
    assert file.read() == state


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_reads_the_same(file, encoding):
    file.path.write_text(json.dumps(FORMAT_1, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert file.read() == STATE


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        json.dumps(FORMAT_1)[:40],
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
    ],
)
def test_a_damaged_file_is_a_clear_error_and_is_left_alone(file, content):
    file.path.write_text(content)
    with pytest.raises(SetupError, match=r"state\.json is damaged .*delete it"):
        file.read()
    assert file.path.read_text() == content


def test_a_later_format_is_refused_by_its_number(file):
    file.path.write_text(json.dumps({"format": 2}))
    with pytest.raises(SetupError, match="has format 2"):
        file.read()


def test_a_write_that_fails_leaves_the_old_state(file):
    file.write(STATE)
    file.path.with_suffix(".new").mkdir()
    with pytest.raises(SetupError, match="cannot write"):
        file.write(INITIAL_STATE)
    assert file.read() == STATE


def test_two_schedulers_cannot_share_a_folder(file):
    with pytest.raises(SetupError, match="another scheduler"):
        StateFile(file.path.parent)
