import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shoal.cli.workloads import WORKLOADS, Answer, summarize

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
    for url in (peer.url, peer.url + "/v1/"):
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


def test_percentiles_are_measured_values():
    answers = [
        Answer(input_tokens=1, cached_tokens=0, output_tokens=3, first_token=i, latency=i + 4)
        for i in range(1, 11)
    ]
    report = summarize(WORKLOADS["batch"], answers, [], seconds=2)
    assert report["first_token_seconds"] == {"p50": 5, "p90": 9, "p99": 10}
    assert (report["per_token_seconds"]["p50"], report["output_tokens_per_second"]) == (2, 15)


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
