"""A cluster of real processes on loopback, which a test can kill, freeze and restart."""

import asyncio
import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shoal.client import Admin, Client
from shoal.v1 import admin_pb2_grpc, inference_pb2_grpc
from tests.launcher import CAN_FORK, ForkedProcess

PATIENCE = 120  # Only a failing test waits this long. A first start compiles the kernels.

# A request that outlasts any test, and gives the same tokens every time.
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True, "seed": 1}

# A service binds its TCP port seconds after the port was chosen. Holding the UDP port of the same number
# keeps every test process from choosing it again meanwhile.
_port_claims = []
MAX_PORT_CLAIMS = 100  # macOS allows a process 256 open files.


def wait_until(condition, what="the condition"):
    """Returns the condition's first true value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE, f"gave up waiting for {what}"
        time.sleep(min(0.01 + waited / 10, 0.25))  # Asking takes a core from what is awaited.
    return value


async def until(condition):
    """As `wait_until`, for a condition that the test's own event loop brings about."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)
    return value


def free_address(ports=1):
    """The first of that many consecutive ports.

    They lie below those that the kernel hands out, so that they stay free across a restart.
    """
    while True:
        first = random.SystemRandom().randrange(15_000, 32_000)
        if all(map(_claim_port, range(first, first + ports))):
            return f"127.0.0.1:{first}"


def _claim_port(port):
    claim = socket.socket(type=socket.SOCK_DGRAM)
    try:
        claim.bind(("127.0.0.1", port))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
    except OSError:
        claim.close()
        return False
    _port_claims.append(claim)
    if len(_port_claims) > MAX_PORT_CLAIMS:
        _port_claims.pop(0).close()
    return True


def is_serving(address, service=""):
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        try:
            request = health_pb2.HealthCheckRequest(service=service)
            response = health_pb2_grpc.HealthStub(channel).Check(request, timeout=5)
        except grpc.RpcError:
            return False
    return response.status == health_pb2.HealthCheckResponse.SERVING


class Service:
    """One process. Its settings are keywords: `max_queue=2` is `--max-queue 2`, and a list repeats a flag.

    A service with variables in `env` is started from nothing, since Python or a library may read them on
    import. Any other is forked from a launcher, which takes a fraction of the time.
    """

    def __init__(self, kind, log, settings, env):
        self.kind, self.settings, self._log, self.env = kind, settings, log, env
        self._module = settings.pop("module", "shoal.cli")  # Another may plant a fault, and then run it.
        self.start()

    def start(self):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("SHOAL_", "OTEL_"))}
        for name, value in self.settings.items():
            env[f"SHOAL_{name.upper()}"] = "\n".join(map(str, value if isinstance(value, list) else [value]))
        env |= self.env
        with self._log.open("a") as log:
            if CAN_FORK and not self.env:
                self.process = ForkedProcess(self._module, self.kind, env, self._log)
            else:
                command = [sys.executable, "-m", self._module, self.kind]
                self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        process = psutil.Process(self.process.pid)
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED, f"the {self.kind} to stop")

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def terminate(self):
        self.process.terminate()

    def exit_code(self):
        return self.process.wait(PATIENCE)


class Cluster:
    """`worker`, `scheduler` and `tokenizer` are each service's settings. Workers are named w1, w2, ...

    `model` may be a list. `workers` is then the number for each model, or a list of those numbers.
    """

    def __init__(
        self, folder: Path, model, workers=1, *, worker=None, scheduler=None, tokenizer=None, env=None
    ):
        self.folder, self.models = folder, model if isinstance(model, list) else [model]
        self.model = self.models[0]
        self.admin_address, self.scheduler_address = free_address(), free_address()
        self.workers, self.services = {}, []
        self.env, self._worker, self._tokenizer = env or {}, worker or {}, tokenizer or {}
        self._numbers = itertools.count(1)
        ports = {"admin_listen": self.admin_address, "scheduler_listen": self.scheduler_address}
        self.scheduler = self._start("scheduler", ports | {"state_dir": folder / "state"} | (scheduler or {}))
        self.tokenizer = self.add_tokenizer()
        self.address = self.tokenizer.settings["listen"]
        counts = workers if isinstance(workers, list) else [workers] * len(self.models)
        for each, count in zip(self.models, counts, strict=True):
            for _ in range(count):
                self.add_worker(**{"model": each} | self._worker)
        self.client = Client(self.address, api_key=self._tokenizer.get("api_key"))
        self.admin = Admin(self.admin_address, admin_key=(scheduler or {}).get("admin_key"))
        options = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 100)]
        self._channels = [grpc.insecure_channel(each, options) for each in (self.address, self.admin_address)]
        self.stub = inference_pb2_grpc.InferenceServiceStub(self._channels[0])
        self.admin_stub = admin_pb2_grpc.AdminServiceStub(self._channels[1])

    def add_worker(self, **settings):
        """Returns at once; `wait_ready` waits for it."""
        defaults = {"model": self.model, "scheduler": self.scheduler_address, "threads": 1}
        settings = defaults | {"worker_id": f"w{next(self._numbers)}"} | self._worker | settings
        self.workers[settings["worker_id"]] = worker = self._start("worker", settings)
        return worker

    def add_tokenizer(self, **settings):
        defaults = {"model": self.models, "scheduler": self.scheduler_address, "listen": free_address()}
        defaults["http_listen"] = free_address()
        return self._start("tokenizer", defaults | self._tokenizer | settings)

    def wait_ready(self, workers=None, state="ready"):
        """Waits until that many workers, by default all that are alive, are in that state."""
        if workers is None:
            workers = sum(each.process.poll() is None for each in self.workers.values())
        alive = [each for each in self.services if each.process.poll() is None]

        def ready():
            for service in alive:
                assert service.process.poll() is None, f"the {service.kind} ended:\n{service.log}"
            return (
                is_serving(self.admin_address)
                and is_serving(self.address, "shoal.v1.InferenceService" if workers else "")
                and [each.state for each in self.status().workers] == [state] * workers
            )

        wait_until(ready, f"{workers} workers to be {state}")
        return self

    def fresh_admin(self):
        """A new connection, since an old one may be sitting out its backoff after a restart."""
        return Admin(self.admin_address, admin_key=self.scheduler.settings.get("admin_key"))

    def status(self):
        with self.fresh_admin() as admin:
            return admin.get_cluster()

    def busy_worker(self):
        """Waits until a worker is running a request, and returns its id."""
        return wait_until(
            lambda: [each.worker_id for each in self.status().workers if each.running_requests]
        )[0]

    def tokens_made(self):
        return sum(each.generated_tokens for each in self.status().workers)

    def start_endless(self, **fields):
        """A stream that has begun to answer."""
        stream = self.client.stream("a", logprobs=True, **ENDLESS | fields)
        next(stream)
        return stream

    def finish_endless(self, stream):
        """Sees that the stream is still being fed, and then ends it and returns all that it got."""
        made = self.tokens_made()
        wait_until(lambda: self.tokens_made() > made + 20, "more tokens")
        assert self.client.abort(stream.request_id)
        return stream.result()

    def check_undisturbed(self, stream, **fields):
        """Finishes the stream, and compares it bit for bit with one that nothing happened to."""
        answer = self.finish_endless(stream)
        got = answer.completions[0]
        again = self.client.generate(
            "a", logprobs=True, **ENDLESS | fields | {"max_tokens": len(got.token_ids)}
        )
        wanted = again.completions[0]
        assert (got.token_ids, got.text, got.logprobs) == (wanted.token_ids, wanted.text, wanted.logprobs)
        return answer

    def stream_through_a_killed_worker(self):
        """Kills a stream's worker after 100 tokens, and returns the answer from `check_undisturbed`."""
        self.wait_idle()
        made, stream = self.tokens_made(), self.start_endless()
        wait_until(lambda: self.tokens_made() > made + 100)
        self.workers[self.busy_worker()].kill()
        self.wait_ready()
        return self.check_undisturbed(stream)

    def wait_idle(self):
        """Idle means empty: no request and no page is held anywhere."""

        def idle():
            status = self.status()
            held = [
                each.running_requests + each.waiting_requests + each.kv_used_tokens for each in status.workers
            ]
            return not status.queued_requests and not any(held)

        wait_until(idle, "the cluster to be empty")

    def close(self):
        for each in (self.client, self.admin, *self._channels):
            each.close()
        for service in self.services:
            service.kill()
        for service in self.services:
            print(f"--- {service.kind}\n{service.log}", file=sys.stderr)  # pytest shows it on a failure.
        for service in self.services:
            assert "Traceback" not in service.log, f"the {service.kind} logged a traceback"

    def _start(self, kind, settings):
        log = self.folder / f"{len(self.services)}-{kind}.log"
        self.services.append(service := Service(kind, log, settings, self.env))
        return service
