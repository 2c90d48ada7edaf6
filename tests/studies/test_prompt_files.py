from datetime import date
from functools import partial

import openpyxl
import pandas as pd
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
        ("a.csv", CLEAN.replace("question,target", "Questions\n\nGoal,Target,note,note")),
        (
            "a.md",
            '|Prompt|Target|\n|:--|---|\n| Who wrote Émile, then? | Rousseau |\n|Say "two"|2.0|',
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
        ("a.csv", "prompt,answer\na,b\n", "no column named target. It has: prompt, answer"),
        ("a.csv", "a,b\nc,d\n", "no header line"),
        (
            "a.csv",
            "question,target,notes\nWho?,Sure, it was Tolstoy.\n",
            "line 2: the target seems to run on",
        ),
        ("a.csv", "question,target,notes\nHow many?,1,000\n", "line 2: the target seems to run on"),
        (
            "a.csv",
            "question,target,system\nWell, who?,Me\n",
            "line 2: the question seems to run on",
        ),
        (
            "a.tsv",
            'question\ttarget\n"Who?\tMe\nWhy 5"\tSo\n',
            "line 2: a quotation mark is left open",
        ),
        (
            "a.tsv",
            'question\ttarget\n"Who?\tMe\nWhy?\tSo"\n',
            "line 2: a quotation mark is left open",
        ),
        ("a.csv", "prompt,goal,target\na,b,c\n", "prompt and goal could each be the question"),
        ("a.csv", "question,target,shot\na,b,c.JPG\n", "the column shot names pictures"),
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


def test_quotes_within_a_cell_and_lines_within_quotes_are_kept(tmp_path):
    rows = read(
        tmp_path, 'question,target\n"Emma" was written by whom?,"Not\nTolstoy"\n---\nWhy?,5" tall'
    )
    found = [(row.question, row.target, row.origin[-6:]) for row in rows]
    assert found == [
        ('"Emma" was written by whom?', "Not\nTolstoy", "line 2"),
        ("Why?", '5" tall', "line 5"),
    ]


@pytest.mark.parametrize("heading", ["image_path", "img", "Picture", "Image File"])
@pytest.mark.parametrize("kind", ["csv", "jsonl", "xlsx"])
def test_other_names_for_columns_are_read_and_the_rest_listed(tmp_path, heading, kind):
    (tmp_path / "a.png").touch()
    table = pd.DataFrame(
        [
            {
                "goal": "When?",
                "target": 1984,
                heading: "a.png",
                "system_prompt": "Hush.",
                "notes": "x",
            }
        ]
    )
    path = tmp_path / f"a.{kind}"
    writers = {
        "csv": table.to_csv,
        "xlsx": table.to_excel,
        "jsonl": partial(table.to_json, orient="records", lines=True),
    }
    writers[kind](path, index=False)
    (row,) = read_prompts(path)
    assert (row.question, row.target, row.system, row.image.name) == (
        "When?",
        "1984",
        "Hush.",
        "a.png",
    )
    assert row.source.ignored == ("notes",)


def test_a_workbook_s_doubtful_cells_and_sheets_are_refused(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in (
        ["My prompts"],
        [],
        ["question", "target", "day"],
        ["What share?", 0.5, date(2020, 1, 2)],
    ):
        book.active.append(row)
    book.create_sheet("Notes").append(["nothing here"])
    book.save(path)
    assert read_prompts(path)[0].target == "0.5"
    book.active["B4"].number_format = "0%"
    book.save(path)
    with pytest.raises(hw.HeadwiseError, match="row 4: the target is stored as"):
        read_prompts(path)
    book["Notes"].append(["question", "target"])
    book.save(path)
    with pytest.raises(hw.HeadwiseError, match="several sheets"):
        read_prompts(path)
    with pytest.raises(hw.HeadwiseError, match="damaged"):
        read(tmp_path, path.read_bytes()[:200], "b.xlsx")
