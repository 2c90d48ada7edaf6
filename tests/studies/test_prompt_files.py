import pytest

import headwise as hw
from headwise.studies import read_prompts
from tests import tiny

EXPECTED = [("Who wrote Émile, then?", "Rousseau"), ('Say "two"', "2.0")]
CLEAN = 'question,target\n"Who wrote Émile, then?",Rousseau\n"Say ""two""",2.0\n'
LINES = '{"question": "Who wrote Émile, then?", "target": "Rousseau"}\n'
LINES += '{"Question": "Say \\"two\\"", "target": 2.0}\n'


def read(tmp_path, content, name="prompts.csv"):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_prompts(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.csv", CLEAN.replace(" ", "\xa0")),
        ("a.csv", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt", CLEAN.replace('",', '"\t').replace("n,t", "n\tt").encode("utf-16")),
        (
            "a.csv",
            "sep=;\nMy prompts;;\n;;\nID;Target ; Question;\n"
            '1;Rousseau ;Who wrote Émile, then?;\n;;;\n2;2.0;Say "two";',
        ),
        (
            "a.csv",
            CLEAN.replace('",', '", ').replace("Rousseau\n", "Rousseau\nquestion,target\n\n"),
        ),
        ("a.jsonl", LINES + "\n"),
        ("a.json", "[" + LINES.replace("}\n{", "},\n{") + "]"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert [(row.question, row.target) for row in read(tmp_path, content, name)] == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", CLEAN + "Well, who?,Me\n", "line 4: there are more cells"),
        ("a.csv", CLEAN + '"Who?,Me\nWhy?,So\n', "line 4: a quotation mark is left open"),
        ("a.csv", CLEAN + "Who?\n", "line 4: the target is empty"),
        ("a.csv", "prompt,answer\na,b\n", "no header line"),
        ("a.csv", "question,target,Target\na,b,c\n", "two columns named 'target'"),
        ("a.csv", "question,target\n", "no prompts"),
        ("a.jsonl", LINES + "{'question': 1}", "line 3: not valid JSON"),
        (
            "a.jsonl",
            LINES + '{"question": "a", "target": ["b"]}',
            "line 3: the target must be text",
        ),
    ],
)
def test_what_is_ambiguous_names_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        read(tmp_path, content, name)


def test_a_base_model_gets_one_space_before_the_target(tmp_path):
    (row,) = read(tmp_path, "question,target\nI like my , cat\n")
    assert row.prompt(tiny.lens(template=None)).text == "I like my cat"
    assert row.prompt(tiny.lens()).text.endswith("assistant\ncat")
