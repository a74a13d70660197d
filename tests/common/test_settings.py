import pytest

from shoal.common.errors import SetupError
from shoal.common.settings import SchedulerSettings, TokenizerSettings, WorkerSettings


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
