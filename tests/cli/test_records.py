import json
import tracemalloc

import pytest

from shoal.cli.input import records
from shoal.cli.output.terminal import CommandError

VALUES = [{"prompt": "café 你好 😀\u2028]"}, "text", 1.5e300, {"messages": [{"role": "user"}]}]
LINES = [json.dumps(each, ensure_ascii=False) for each in VALUES]
FORMS = {
    "lines": ("\n".join(LINES) + "\n", [1, 2, 3, 4]),
    "blank lines, no last newline": ("\n" + "\n \n".join(LINES), [2, 4, 6, 8]),
    "joined files": ("\n\ufeff".join(LINES), [1, 2, 3, 4]),
    "array": (json.dumps(VALUES) + "\n\n", [1, 1, 1, 1]),
    "indented array": (json.dumps(VALUES, indent=1), [2, 5, 6, 7]),
    "indented values": ("\n".join(json.dumps(each, indent=1) for each in VALUES), [1, 4, 5, 6]),
    "indented after one-line": ("\n".join([*LINES[:3], json.dumps(VALUES[3], indent=2)]), [1, 2, 3, 4]),
    "one-line after wrapped": ("\n".join([LINES[0].replace(": ", ":\n\n  "), *LINES[1:]]), [1, 4, 5, 6]),
    "spread without indent": ("\n".join([*LINES[:3], json.dumps(VALUES[3], indent=0)]), [1, 2, 3, 4]),
}


@pytest.fixture
def read(tmp_path):
    def run(content):
        (tmp_path / "in").write_bytes(content)
        with records.open_records(str(tmp_path / "in")) as found:
            return list(found)

    return run


@pytest.mark.parametrize("form", FORMS)
def test_a_file_gives_the_same_values_however_it_was_saved(read, form):
    text, lines = FORMS[form]
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            found = read(text.replace("\n", newline).encode(encoding))
            assert found == list(map(records.JsonRecord, lines, VALUES))


def test_an_array_may_be_cut_into_pieces_anywhere(read, monkeypatch):
    for size in range(1, 70):
        monkeypatch.setattr(records, "_PIECE", size)
        assert [each.value for each in read(json.dumps(VALUES).encode())] == VALUES


def test_a_bad_line_affects_no_other(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_LENGTH", 10_000)
    found = read(b'["1"]\n{"a": }\n"caf\xe9"\n' + b"x" * 30_000 + b"\n" + b"[" * 9_000 + b'\n"fine"')
    assert [each.line for each in found] == [1, 2, 3, 4, 5, 6]
    problems = ["column 7", "not UTF-8", "longer than", "nested too deeply"]
    assert all(part in each.problem for part, each in zip(problems, found[1:5], strict=True))
    assert (found[0].value, found[-1].value) == (["1"], "fine")


def test_a_record_that_was_cut_anywhere_takes_no_other_with_it(read):
    whole = '{"prompt": "a {[\\"", "messages": [{"n": 1}]}'
    for cut in range(1, len(whole)):
        found = read(f'"first"\n{whole[:cut]}\n{whole}\n{whole[:cut]}'.encode())
        assert [bool(each.problem) for each in found] == [False, True, False, True], whole[:cut]


@pytest.mark.parametrize(
    "first",
    [
        "Text me later",
        "prompt, please",
        'He said "a","b"',
        'Split a string on "," in Python',
        'Label "hi" as greeting, question, or other',
    ],
)
def test_a_first_prompt_that_is_a_little_like_a_table_is_read(read, first):
    assert read(json.dumps(first).encode()) == [records.JsonRecord(1, first)]


@pytest.mark.parametrize("name", ["in.jsonl", "in.NDJSON"])
def test_in_a_file_named_as_json_lines_a_string_is_never_a_heading(tmp_path, name):
    (path := tmp_path / name).write_text('"Questions"\n"Second"\n')
    with records.open_records(str(path)) as found:
        assert [each.value for each in found] == ["Questions", "Second"]


def test_a_file_named_csv_is_read_only_if_it_holds_objects(tmp_path):
    (path := tmp_path / "reviews.CSV").write_text('"review"\n"Fine"\n')
    with records.open_records(str(path)) as found, pytest.raises(CommandError, match="looks like CSV"):
        list(found)
    path.write_text(LINES[0])
    with records.open_records(str(path)) as found:
        assert [each.value for each in found] == VALUES[:1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[\n"a",\n{"b": oops}\n]', "line 3: not valid JSON"),
        (b'```json\n[\n  "a"\n]\n```', "line 1: not valid JSON"),
        (b'[\n"a"\n"b"]', "line 3: the array needs a comma"),
        (b'[\n"a",\n"b"', "line 3: the array needs a comma or its closing bracket"),
        (b'[\n"a"\n]\n"b"', "line 4: there is more"),
        (b'"a"\n{\n  "n": 1\n  "stop": [\n    "b"\n  ]\n}', "line 4: not valid JSON.* that line 2 begins"),
        (b'"a"\n{prompt: "a", "stop":\n  [\n  "b"\n]}', "line 2: not valid JSON"),
        (b'"a"\n{"stop": [\n\n"b"\n]', "line 5: not valid JSON"),
        (b'"prompt"\n"Hello"\n', "looks like CSV"),
        (b'My prompts\n\nsep=,\nprompt\n"Hello, you"\n', "looks like CSV"),
        (b'id,Prompt\n1,"Hello, you"\n', "looks like CSV"),
        (b'"1";"Say\n""hello""\n"\n', "looks like CSV"),
        (b'7\t"Hello"\n', "looks like CSV"),
        ('"a"\n"b"\n'.encode("utf-16")[:-1], "not UTF-8 or UTF-16"),
    ],
)
def test_a_file_that_cannot_be_taken_apart_is_refused(read, content, message):
    with pytest.raises(CommandError, match=message):
        read(content)


def test_a_long_array_on_one_line_is_never_held_whole(tmp_path):
    (path := tmp_path / "in").write_text(json.dumps([{"prompt": "x" * 10_000}] * 3_000))
    tracemalloc.start()
    with records.open_records(str(path)) as found:
        count = sum(1 for _ in found)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 3_000
    assert peak < path.stat().st_size / 4
