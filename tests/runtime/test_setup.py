"""Settings, ports and model folders that cannot be used are refused in one clear line."""

import json
import shutil
import socket

import pytest

from shoal.runtime import hub
from shoal.runtime.cores import usable_cores
from shoal.runtime.errors import SetupError
from shoal.runtime.model_card import read_card
from shoal.runtime.ports import Port
from shoal.runtime.settings import SchedulerSettings, TokenizerSettings, WorkerSettings
from shoal.runtime.tracing import Tracing
from tests.conftest import REAL_MODEL


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (SchedulerSettings, {"max_queue": 0}, "--max-queue 0: must be between 1 and"),
        (SchedulerSettings, {"worker_wait": float("nan")}, "--worker-wait nan"),
        (SchedulerSettings, {"admin_listen": "0.0.0.0:1"}, "needs --admin-key or --trust-network"),
        (SchedulerSettings, {"scheduler_listen": "[::]:1", "admin_key": "k"}, "needs --cluster-key"),
        (TokenizerSettings, {"listen": "0.0.0.0:1"}, "needs --api-key"),
        (TokenizerSettings, {"listen": "50051"}, "HOST:PORT"),
        (TokenizerSettings, {"api_key": "two words"}, "^--api-key: a key is printable"),
        (WorkerSettings, {"worker_listen": "0.0.0.0:0"}, "needs --cluster-key"),
        (WorkerSettings, {"backend": "fast"}, "choose one of auto"),
    ],
)
def test_a_bad_setting_is_named(kind, fields, message):
    with pytest.raises(SetupError, match=message):
        kind(**fields)


def test_keys_are_left_out_when_settings_are_printed():
    assert "secret" not in repr(TokenizerSettings(api_key="secret", cluster_key="secret"))


async def test_a_second_server_on_a_port_fails():
    first = Port.public("--listen", "127.0.0.1:0", "a", TokenizerSettings())
    await first.start(lambda *_: None, None)
    with pytest.raises(SetupError, match=f"--listen {first.address}: .*already in use"):
        Port.public("--listen", first.address, "a", TokenizerSettings())
    with pytest.raises(OSError, match="already in use"):
        socket.create_server(("127.0.0.1", first.number), reuse_port=True)
    await first.stop(0)


@pytest.mark.parametrize(("quota", "most"), [("100000 100000", 1), ("50000 100000", 1), ("max 100000", None)])
def test_a_container_quota_limits_the_cores(tmp_path, quota, most):
    unlimited = usable_cores(tmp_path)
    (tmp_path / "cpu.max").write_text(quota)
    assert usable_cores(tmp_path) == (most or unlimited)


@pytest.mark.parametrize("name", ["", "/no/such/folder", "./missing", "a/b/c", __file__])
def test_a_path_that_is_no_folder_is_not_looked_up_on_the_hub(name):
    with pytest.raises(SetupError, match="is not a folder"):
        hub.fetch(name, weights=True)


def test_a_cached_model_needs_no_hub(real_model, caplog):
    caplog.set_level("INFO", "shoal")
    assert hub.fetch(REAL_MODEL, weights=True) == real_model
    assert "fetching" not in caplog.text


def test_a_card_gathers_every_stop_token_and_reads_files_as_editors_save_them(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "copy")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 0]}), "utf-8-sig")
    (folder / "config.json").write_text((tiny_model / "config.json").read_text(), "utf-16", newline="\r\n")
    card = read_card(folder)
    assert (card.eos_ids, card.vocabulary) == ((0, 2, 7), read_card(tiny_model).vocabulary)

    (folder / "config.json").write_text("{")
    with pytest.raises(SetupError, match=r"cannot read .*config\.json"):
        read_card(folder)


def test_an_unknown_trace_exporter_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    with pytest.raises(SetupError, match="OTEL_TRACES_EXPORTER=zipkin"):
        Tracing.from_environment("shoal-test")
