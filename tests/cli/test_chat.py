import pytest
from grpc import StatusCode

from shoal.v1 import inference_pb2 as pb
from tests.cli.processes import Terminal
from tests.client.stand_in import HANG, PATIENCE, Failure, chunks

ODD = {
    "long": [*chunks("On and \x1b[2J", finish=None), HANG],
    "bad": [Failure(StatusCode.INVALID_ARGUMENT, "refused")],
}


@pytest.fixture
def sent(server, monkeypatch):
    """The conversations that reach a model which answers in capitals. Each message is 100 tokens."""
    conversations = []

    def script(request):
        if isinstance(request, pb.GetModelRequest):
            return [pb.GetModelResponse(name="shouter", context_length=1_000)]
        texts = [each.content for each in request.chat.messages]
        if isinstance(request, pb.TokenizeRequest):
            return [pb.TokenizeResponse(token_ids=[0] * 100 * len(texts))]
        conversations.append(texts)
        return ODD.get(texts[-1]) or chunks(texts[-1].upper())

    server.script = script
    monkeypatch.setenv("SHOAL_ADDRESS", server.address)
    return conversations


def test_ctrl_c_stops_the_answer_and_the_conversation_goes_on(server, sent):
    with Terminal("chat") as terminal:
        terminal.expect(">>> ")
        terminal.type("long\n")
        terminal.expect("On and \\x1b[2J")
        terminal.type("\x03")
        terminal.expect("(stopped)")
        calls = iter(server.received, None)
        assert next(each for each in calls if each.method == "StreamGenerate").ended.wait(PATIENCE)
        for keys, reply in (("bad\n", "error: refused"), ("/x\n", "not a command"), ("hi\n", "HI")):
            terminal.expect(">>> ")
            terminal.type(keys)
            terminal.expect(reply)
        terminal.expect(">>> ")
        terminal.type("\x04")
        assert terminal.process.wait(PATIENCE) == 0
    assert sent[-1] == ["long", "On and \x1b[2J", "hi"]


def test_commands_edit_the_history(shoal, sent):
    result = shoal("chat", "--system", "s", stdin="a\nb\n/retry\n/undo\nc\\\nd\n/clear\ne\n/exit\nf\n")
    assert (result.returncode, result.stdout) == (0, "A\nB\nB\nC\nD\nE\n")
    assert sent == [list("sa"), list("saAb"), list("saAb"), [*"saA", "c\nd"], list("se")]


def test_the_oldest_exchanges_make_room_for_an_answer(shoal, sent):
    result = shoal("chat", "--system", "s", "--max-tokens", 500, stdin="a\nb\nc\n")
    assert sent[-1] == list("sbBc")
    assert "forgot the oldest 2 messages" in result.stderr


def test_a_script_stops_at_its_first_error(shoal, sent):
    result = shoal("chat", stdin="bad\nnext\n")
    assert (result.returncode, result.stderr, sent) == (1, "error: refused\n", [["bad"]])


def test_a_scripts_last_line_is_sent_even_if_it_ends_with_a_backslash(shoal, sent):
    assert shoal("chat", stdin="a\\\nb\\\n").returncode == 0
    assert sent == [["a\nb\\"]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_is_read_as_it_was_saved(shoal, sent, encoding):
    assert shoal("chat", stdin="魚\r\n", encoding=encoding).returncode == 0
    assert sent == [["魚"]]


def test_a_closed_input_is_an_empty_one(shoal, sent, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    assert (shoal("chat").returncode, sent) == (0, [])


def test_the_model_is_the_one_named_or_the_first_that_generates(shoal, server, monkeypatch):
    models = {
        "embed": pb.MODEL_KIND_EMBEDDER,
        "chat": pb.MODEL_KIND_GENERATOR,
        "tuned": pb.MODEL_KIND_GENERATOR,
    }
    described = {
        name: pb.GetModelResponse(name=name, kind=kind, context_length=99) for name, kind in models.items()
    }
    counted_by = set()

    def script(request):
        match request:
            case pb.GetModelRequest():
                return [described[request.model or "embed"]]
            case pb.ListModelsRequest():
                return [pb.ListModelsResponse(models=described.values())]
            case pb.TokenizeRequest():
                counted_by.add(request.model)
                return []
        return chunks(request.model or "default")

    server.script = script
    monkeypatch.setenv("SHOAL_ADDRESS", server.address)
    monkeypatch.setenv("SHOAL_MODEL", "for the services")
    assert (shoal("chat", stdin="a\nb\n").stdout, counted_by) == ("default\n" * 2, {"chat"})
    assert shoal("chat", "--model", "tuned", stdin="a\n").stdout == "tuned\n"
    assert "this embedder does not generate" in shoal("chat", "--model", "embed", stdin="a\n").stderr
    assert (
        shoal("generate", "a").stdout + shoal("generate", "a", "--model", "tuned").stdout
        == "default\ntuned\n"
    )
