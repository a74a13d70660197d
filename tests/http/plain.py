"""HTTP without a client library, for what those hide: headers, comments and the exact text."""

import http.client
import json
from contextlib import closing


def begin(tokenizer, path, body, headers=None):
    """Returns the connection, with the request sent."""
    connection = http.client.HTTPConnection(tokenizer.settings["http_listen"])
    connection.request("POST", path, json.dumps(body), headers or {})
    return connection


def post(tokenizer, path, body, headers=None):
    """Returns the response, with its `text`, and the `events()` of a stream."""
    with closing(begin(tokenizer, path, body, headers)) as connection:
        response = connection.getresponse()
        response.text = response.read().decode()
    response.events = lambda: events_in(response.text)
    return response


def events_in(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
