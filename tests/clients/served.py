"""The cluster as the clients' tests see it: an address, a script, and what the tokenizer logged."""

import json

from tests.harness import wait_until

MODEL = "shoal-tests/scripted"  # Most models' names have a slash, and some clients read a meaning into it.
API_KEY = "made-up"
_PAGE_TOKENS = 16


class Served:
    def __init__(self, cluster, script):
        self.url = f"http://{cluster.tokenizer.settings['http_listen']}"
        self.script, self._tokenizer = script, cluster.tokenizer
        self._forgotten_lines = 0

    def forget(self):
        """Hides the rules, prompts and log lines so far from the next test."""
        self.script.clear()
        self._forgotten_lines += len(self._log())

    def warnings(self):
        return [line["message"] for line in self._log() if line["level"] != "info"]

    def check_answered(self, count):
        """Returns the log's line for each request that reached the model. A line may come after its reply."""

        def lines():
            return [line for line in self._log() if line.get("workers")]

        wait_until(lambda: len(lines()) >= count, "each request's line of log")
        assert len(lines()) == count
        return lines()

    def check_prefix_cache(self, requests, user_turns=()):
        """Each request found the whole prompt of the one before in the cache, but for its last page.

        `user_turns` are the indices of requests that bring a new message from the user. The template then
        drops the last turn's thoughts, as Qwen3's does, so the cache holds only up to that turn's start.
        """
        lines = self.check_answered(requests)
        print("prompt and cached tokens:", [(each["prompt_tokens"], each["cached_tokens"]) for each in lines])
        turn_start = 0
        for index in range(1, requests):
            earlier = index - 1
            if index in user_turns:
                earlier, turn_start = turn_start, index
            assert lines[index]["cached_tokens"] >= lines[earlier]["prompt_tokens"] - _PAGE_TOKENS

    def _log(self):
        whole_lines = self._tokenizer.log.split("\n")[:-1]
        return [json.loads(line) for line in whole_lines[self._forgotten_lines :]]
