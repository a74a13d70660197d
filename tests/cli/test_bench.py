import asyncio
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice, pairwise
from statistics import mean, stdev
from types import SimpleNamespace

import pytest

from shoal.cli.commands.bench.figures import Measurement, summarize
from shoal.cli.commands.bench.load import measure
from shoal.cli.commands.bench.replays import Arrival, Trace
from shoal.cli.commands.bench.workloads import WORKLOADS, Workload

USAGE = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 3}}
WHOLE = [{"choices": [{"text": "a"}]}, {"choices": [{"text": "b", "finish_reason": "length"}]}, USAGE]


@pytest.fixture
def peer():
    """An OpenAI-style server. The first request, which warms it up, always gets a whole answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer("/v1/models", json.dumps({"data": [{"id": "theirs"}]}))

        def do_POST(self):
            http.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            events = http.events if len(http.bodies) > 1 else WHOLE
            self.answer(
                "/v1/completions",
                "".join(f"data: {json.dumps(each)}\n\n" for each in events) + "data: [DONE]\n\n",
            )

        def answer(self, path, text):
            self.send_response(200 if self.path == path else 404)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.bodies, http.events, http.url = [], WHOLE, f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield http
        http.shutdown()


def test_counts_are_the_servers_own_and_prompts_are_new_in_each_run(shoal, peer):
    prompts = []
    for url in (peer.url, peer.url + "/v1/", peer.url + "/v1/chat/completions"):
        result = shoal("bench", "--url", url, "--workload", "prefix", "--requests", 2, "--json")
        [report] = json.loads(result.stdout)
        assert (result.returncode, report["output_tokens"], report["input_tokens"]) == (0, 6, 10)
        one, two = peer.bodies[-2:]
        assert (one["model"], one["max_tokens"], one["ignore_eos"], len(one["prompt"])) == (
            "theirs",
            32,
            True,
            528,
        )
        assert one["prompt"][:512] == two["prompt"][:512]
        assert one["prompt"][512:] != two["prompt"][512:]
        prompts.append(one["prompt"])
    assert prompts[0][:16] != prompts[1][:16]


@pytest.mark.parametrize(
    ("workload", "events", "message"),
    [
        ("single", WHOLE[:2], "no token counts"),
        ("single", [WHOLE[0], USAGE], "did not finish"),
        ("single", [{"error": {"message": "out of memory"}}], "out of memory"),
        ("single", ["nonsense"], "not answer in OpenAI's form"),
        ("json", WHOLE, "does not follow the schema"),
    ],
)
def test_failed_requests_are_reported_and_fail_the_command(shoal, peer, workload, events, message):
    peer.events = events
    result = shoal("bench", "--url", peer.url, "--workload", workload, "--requests", 3)
    assert result.returncode == 1
    assert message in result.stderr
    assert result.stderr.endswith("error: 3 of 3 requests failed\n")


def test_a_wrong_url_or_rate_gets_one_clear_line(shoal, server):
    for flags, words in (
        (["--url", f"http://{server.address}"], "is that the right port?"),
        (["--url", "http://["], "is not a valid URL"),
        (["--url", "http://[", "--rate", "inf"], "--rate inf: must be between"),
    ):
        [line] = shoal("bench", *flags).stderr.splitlines()
        assert words in line


def test_percentiles_are_measured_values():
    answers = [
        Measurement(input_tokens=1, cached_tokens=0, output_tokens=3, first_token=i, latency=i + 4)
        for i in range(1, 11)
    ]
    report = summarize(WORKLOADS["batch"], answers, [], seconds=2)
    assert report["first_token_seconds"] == {"p50": 5, "p90": 9, "p99": 10}
    assert (report["per_token_seconds"]["p50"], report["output_tokens_per_second"]) == (2, 15)


@pytest.mark.slow
def test_a_real_cluster_answers_every_request_to_its_full_length(shoal, cluster):
    sizes = [
        "--requests",
        6,
        "--concurrency",
        3,
        "--shared-tokens",
        48,
        "--input-tokens",
        4,
        "--output-tokens",
        5,
    ]
    [report] = json.loads(shoal("bench", "--address", cluster.address, *sizes, "--json").stdout)
    assert (report["workload"], report["failed"]) == ("custom", 0)
    assert (report["input_tokens"], report["output_tokens"]) == (6 * 52, 6 * 5)
    assert report["cached_tokens"] > 0


def test_a_trace_keeps_its_shared_prefixes_when_it_is_scaled_down(shoal, cluster, tmp_path):
    lines = [
        {"timestamp": 0, "input_length": 1_280, "output_length": 64, "hash_ids": [0, 1, 2]},
        {"timestamp": 1, "input_length": 1_536, "output_length": 1, "hash_ids": [0, 1, 3]},
        {"timestamp": 2, "input_length": 1_024, "output_length": 32},
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--trace", path, "--block-tokens", 32, "--concurrency", 1, "--json"]
    [report] = json.loads(shoal("bench", "--address", cluster.address, *flags).stdout)
    assert (report["input_tokens"], report["cached_tokens"]) == (80 + 96 + 64, 64)
    assert report["output_tokens"] == 4 + 1 + 2


@pytest.mark.slow
def test_a_prompt_file_is_swept_over_rates_with_cold_caches_and_drawn(shoal, cluster, tmp_path):
    text = "word " * 40
    lines = [text, {"turns": ["A " + text, "more"]}, {"messages": [{"role": "system", "content": text}]}]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--prompts", path, "--output-tokens", 2, "--rate", 100, "--rate", 200, "--json"]
    result = shoal("bench", "--address", cluster.address, *flags, "--plot", tmp_path / "plot.svg")
    reports = json.loads(result.stdout)
    figures = [(each["rate"], each["output_tokens"], each["cached_tokens"]) for each in reports]
    assert figures == [(100, 6, 0), (200, 6, 0)]
    assert "prompts at 200/s" in (tmp_path / "plot.svg").read_text()


def test_arrivals_follow_the_rate_or_the_trace():
    times = list(islice(replace(WORKLOADS["batch"], rate=50).times(seed=1), 5_000))
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert (mean(gaps), stdev(gaps)) == pytest.approx((1 / 50, 1 / 50), rel=0.1)
    arrivals = [Arrival(each, 1, 1, []) for each in (1_000, 4_000)]
    sizes = {"requests": 2, "concurrency": None, "block_tokens": 16, "fixed_output": False}
    assert list(Trace(name="trace", arrivals=arrivals, speed=2, **sizes).times(seed=1)) == [0, 1.5]


async def test_a_request_that_is_held_back_is_timed_from_when_it_was_due():
    starts = []

    async def ask(request, start):
        starts.append(start)
        await asyncio.sleep(0.01)
        return Measurement(input_tokens=1, cached_tokens=0, output_tokens=1, first_token=0, latency=0)

    workload = Workload(name="held", requests=5, concurrency=1, rate=10_000)
    await measure(SimpleNamespace(ask=ask, vocab_size=100), workload, seed=1)
    due = list(islice(workload.times(seed=1), 5))
    assert [each - starts[0] for each in starts] == pytest.approx(due, abs=1e-6)
