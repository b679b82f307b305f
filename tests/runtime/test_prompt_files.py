"""Prompt files as people save them give what the clean file gives."""

import json

import pytest

from foredraft import ForedraftError
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator
from foredraft.runtime.diagnostics.workload import built_in_questions, encode_case, tasks_in_turn
from foredraft.runtime.text.questions import read_questions
from support import BOS, edit_json, encode, make_bundle

TEXTS = ["Příliš žluťoučký kůň?", '{name} is "漢", \u2028 and [1, 2]', "7"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
RECORDS = [
    {"prompt": TEXTS[0], "task": "czech", "id": 1},
    {"question_id": 81, "category": "writing", "turns": ["Two\nlines", "A second turn"]},
    {"messages": [*CHAT, {"role": "assistant", "content": "A data set's answer"}]},
]
FROM_RECORDS = [("czech", TEXTS[0]), ("writing", "Two\nlines"), ("prompts", CHAT)]
CLEAN = {
    "txt": (TEXTS, [("prompts", text) for text in TEXTS]),
    "jsonl": ([json.dumps(record, ensure_ascii=False) for record in RECORDS], FROM_RECORDS),
}


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(question.task, question.content) for question in read_questions(path)]


@pytest.mark.parametrize("kind", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_line_endings_and_blank_lines(tmp_path, kind, encoding, newline):
    (first, second, third), expected = CLEAN[kind]
    for lines in ([first, second, third], ["", " ", f"{first} \t", "", f"\ufeff{second}", f" {third}", "", ""]):
        assert read(tmp_path / f"prompts.{kind}", newline.join(lines).encode(encoding)) == expected


def test_big_endian_utf16_is_known_by_its_mark(tmp_path):
    assert read(tmp_path / "prompts.txt", "\ufeffPříliš".encode("utf-16-be")) == [("prompts", "Příliš")]


@pytest.mark.parametrize("kind", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"])
def test_other_unicode_encodings_are_refused_with_the_cause(tmp_path, kind, encoding):
    with pytest.raises(ForedraftError, match=r"Line 1 of .* not in UTF-8, nor in UTF-16 with a .*Save it as UTF-8"):
        read(tmp_path / f"prompts.{kind}", "\n".join(CLEAN[kind][0]).encode(encoding))


@pytest.mark.parametrize("name", ["prompts.json", "prompts.jsonl.txt", "prompts"])
def test_json_is_known_by_its_content(tmp_path, name):
    for content in ("\n".join(CLEAN["jsonl"][0]), json.dumps(RECORDS), json.dumps(RECORDS, indent=2)):
        assert read(tmp_path / name, content) == FROM_RECORDS
    assert read(tmp_path / name, json.dumps(RECORDS[0], indent=2)) == FROM_RECORDS[:1]
    assert read(tmp_path / name, json.dumps(TEXTS)) == CLEAN["txt"][1]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
@pytest.mark.parametrize(
    "line",
    [
        b'{"prompt": "cut',
        b"{'prompt': 'a'}",
        b'{"prompt": "a"},',
        b'{"text": "a"}',
        b'{"prompt": 5}',
        b'{"prompt": " "}',
        b'{"turns": []}',
        b'{"messages": ["a"]}',
        b'{"messages": [{"role": "assistant", "content": "a"}]}',
        b'{"prompt": "\\ud800"}',
        b"plain text",
        b"caf\xe9",
        pytest.param(b'{"x": ' + b"[" * 100_000, id="deep"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, name, line):
    for number, lines in ((1, [line, b'{"prompt": "a"}']), (3, [b'{"prompt": "a"}', b"", line])):
        with pytest.raises(ForedraftError, match=f"^Line {number} of .*{name}"):
            read(tmp_path / name, b"\r\n".join(lines))


@pytest.mark.parametrize("name", ["a.json", "a.txt"])
@pytest.mark.parametrize(
    ("content", "line"),
    [
        ('[{"prompt": "a"},]', 1),
        ('\n[\n{"prompt": "žžžžžž, ]"},\n{"prompt": "b"},\n\n]\n', 4),
        ('[\n"a",\n"b",\n]', 3),
        ('[\n{\n"prompt": "a",\n},\n{"prompt": "b"}\n]', 3),
        ('{\n"prompt": "a",\n}', 2),
    ],
)
def test_a_trailing_comma_is_named(tmp_path, name, content, line):
    with pytest.raises(ForedraftError, match=f"^Line {line} of .*{name} has a trailing comma.*Delete it"):
        read(tmp_path / name, content)


def test_text_that_asks_about_a_trailing_comma_is_still_text(tmp_path):
    for text in ("[1, 2,] is what?", "What is [1, 2,]"):
        assert read(tmp_path / "a.txt", text) == [("prompts", text)]


def test_an_empty_or_missing_file_is_refused(tmp_path):
    for content in ("", "\ufeff\r\n \n", "[]"):
        with pytest.raises(ForedraftError, match="holds no prompts"):
            read(tmp_path / "a.txt", content)
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(ForedraftError, match=r"Cannot read .*`--prompts`"):
            read_questions(path)


def test_a_prompt_that_the_model_cannot_take_is_named_by_its_line(bundles, tmp_path):
    read(tmp_path / "a.jsonl", json.dumps({"prompt": "x" * 400}) + '\n\n{"messages": [{"content": "a"}]}')
    long, roleless = read_questions(tmp_path / "a.jsonl")
    with InstrumentedGenerator(bundles["fp32"]) as bench:
        with pytest.raises(ForedraftError, match=r"Line 1 of .* has 4\d\d tokens, and the context of 384"):
            encode_case(bench, long)
        with pytest.raises(ForedraftError, match=r"Line 3 of .* Message 0"):
            encode_case(bench, roleless)


def test_text_gets_the_chat_template_unless_it_is_raw_or_there_is_none(bundles, checkpoint, tmp_path):
    read(tmp_path / "a.txt", "Hi")
    (question,) = read_questions(tmp_path / "a.txt")
    with InstrumentedGenerator(bundles["fp32"]) as bench:
        assert encode_case(bench, question, system="Be brief.").ids == bench.encode(CHAT)
        assert encode_case(bench, question).ids == bench.encode(CHAT[1:])
        assert encode_case(bench, question, raw=True).ids == [BOS, *encode("Hi")]
    edit_json(checkpoint / "tokenizer_config.json", remove=["chat_template"])
    with InstrumentedGenerator(make_bundle(tmp_path / "out", checkpoint)) as bench:
        assert encode_case(bench, question).ids == [BOS, *encode("Hi")]


def test_tasks_take_turns():
    questions = built_in_questions()
    tasks = list(dict.fromkeys(question.task for question in questions))
    assert len(tasks) == 6 and [question.task for question in tasks_in_turn(questions)] == tasks * 2
    assert tasks_in_turn(questions, 1) == questions[::2]
