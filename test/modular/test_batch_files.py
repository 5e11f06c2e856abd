"""The rows of `mstar batch`, as people save them, and the data set's record of them."""

import contextlib
import functools
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest

from mstar.batch.data_set import DataSet
from mstar.batch.rows import open_rows
from mstar.batch.tables import with_decimal_points
from mstar.config import ConfigError

PROMPT = 'a fox, "red"; in\tsnow\nat dusk, café'
QUOTED = '"' + PROMPT.replace('"', '""') + '"'
TABLES = {
    "comma": f"id,prompt,guidance_scale\na,{QUOTED},3.5\n",
    "semicolon": f"id;prompt;guidance_scale\r\na;{QUOTED};3,5\r\n",
    "tab": f"id\tprompt\tguidance_scale\ra\t{QUOTED}\t3.5",
    "a BOM and capitals": f"\ufeff ID ,Prompt,Guidance Scale\na, {QUOTED},3.5\n",
    "blank rows and columns": f"\n,,,,\n,id,prompt,guidance_scale,\n,,,,\n,a,{QUOTED},3.5,\n\n",
    "pandas' index": f",id,prompt,guidance_scale\n0,a,{QUOTED},3.5\n",
    "a title": f"sep=;\nVideo;;\nWeek 3, with rain;;\n\nid;prompt;guidance_scale\na;{QUOTED};3,5\n",
}


@pytest.fixture
def rows_of(tmp_path):
    def read(text, name="rows.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return stack.enter_context(open_rows(tmp_path / name))

    with contextlib.ExitStack() as stack:
        yield read


@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_a_spreadsheet_saves_it(rows_of, name):
    (row,) = rows_of(TABLES[name])
    fields = with_decimal_points(row.fields, {"guidance_scale": "number"})
    assert (row.id, row.fault, fields) == ("a", "", {"prompt": PROMPT, "guidance_scale": "3.5"})


def test_a_single_column_keeps_its_commas(rows_of):
    assert [row.fields["prompt"] for row in rows_of('Prompt\na, b; c\n"d, e"\n')] == ["a, b; c", "d, e"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt\na\ncafé\n".encode("cp1252"), r"rows.csv:3: it is not UTF-8"),
        ("prompt\na\n".encode("utf-16"), "not UTF-8"),
        ("prompt\na\n".encode("utf-16-le"), "not UTF-8"),
        ("a fox\na hare\n", "no header"),
        ("prompt,Prompt\na,b\n", "the column prompt is there twice"),
        ("id,prompt\n", "no rows"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(rows_of, content, message):
    with pytest.raises(ConfigError, match=message):
        rows_of(content)


@pytest.mark.parametrize(("header", "row"), [("id,prompt", "{},{}"), ("", '{{"id": {}, "prompt": "{}"}}')])
def test_long_prompts_take_no_memory_and_outlast_an_edit_of_the_file(tmp_path, header, row):
    (file := tmp_path / "rows").write_text(
        "\n".join([header, *(row.format(n, "a" * 5000) for n in range(2000))])
    )
    tracemalloc.start()
    with contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        rows = stack.enter_context(open_rows(file))
        assert tracemalloc.get_traced_memory()[1] < file.stat().st_size / 5
        file.write_text("prompt\nother\n")
        assert (rows[-1].id, rows[-1].fields) == ("1999", {"prompt": "a" * 5000})


def test_rows_from_a_pipe():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w") as pipe:  # noqa: PTH123
        pipe.write("a title\nid;prompt\na;b\n")
        pipe.close()
        with open_rows(Path(f"/dev/fd/{reading}")) as (row,):
            assert (row.id, row.fields) == ("a", {"prompt": "b"})


def test_every_bad_row_has_its_line_and_its_cause(rows_of):
    lines = [
        'a,"two\nlines",',
        "A,x,",
        "../up,x,",
        "/etc/x,x,",
        "b,x,gone.png",
        "c,x,,more",
        'd,"x"y,',
        "e,x,",
        'f,"open,',
    ]
    faults = {row.line: row.fault for row in rows_of("\n".join(["id,prompt,image", *lines]))}
    causes = {
        4: "line 2 has",
        5: "slash",
        6: "slash",
        7: "gone.png",
        8: "no column",
        9: "quotes",
        11: "quotes",
    }
    assert {line for line in faults if faults[line]} == causes.keys()
    assert all(cause in faults[line] for line, cause in causes.items())
    rows = rows_of('{"prompt": "a\u2028b", "id": 7}\n\n[1]\n{"prompt":\n', "rows.jsonl")
    assert [(row.line, row.id, row.fault[:10]) for row in rows] == [
        (1, "7", ""),
        (3, "", "it must be"),
        (4, "", "it is not "),
    ]


def test_the_digest_follows_an_inputs_bytes_and_not_its_name_or_the_priority(rows_of, tmp_path):
    for name, content in {"a": "1", "b": "1", "c": "2"}.items():
        (tmp_path / name).write_text(content)
    a, b, c = rows_of("prompt,control_depth,priority\nx,a,\nx,b,3\nx,c,\n")
    (nested,) = rows_of('{"prompt": "x", "control_videos": {"depth": "a"}}', "rows.jsonl")
    assert a.digest == b.digest == nested.digest != c.digest and a.fields["control_depth"] == tmp_path / "a"


def test_rows_with_no_id_keep_their_files_as_the_list_changes(rows_of, tmp_path):
    def run(prompts, name="rows.csv"):
        rows = rows_of("\n".join(["prompt", *prompts]), name)
        with DataSet.open(tmp_path / "out", tmp_path / name) as data_set:
            pending = data_set.pending(rows)
            with data_set.filling(rows):
                for row in pending:
                    row.suffix = "mp4"
                    data_set.add(row, {}, Path.touch)
        return {int(row.id): row.fields["prompt"] for row in pending}

    manifest = tmp_path / "out/manifest.jsonl"
    assert run("aab") == {1: "a", 2: "a", 3: "b"}
    assert run("xaab") == {4: "x"}
    assert run("xaac") == {3: "c"}
    assert run("y", "other.csv") == {5: "y"}
    manifest.write_bytes(manifest.read_bytes()[:-9])  # as a kill tears it
    (tmp_path / "out/00002.mp4").unlink()
    assert run("xaac") == {2: "a"}
    assert run("aacz") == {5: "z"}  # and the file of the row that has gone stays
    assert sorted(json.loads(line)["id"] for line in manifest.read_text().splitlines()) == [
        f"0000{n}" for n in "12345"
    ]


def test_a_row_that_is_under_way_keeps_its_number(rows_of, tmp_path):
    new, old = rows = rows_of("prompt\nnew\nold\n")
    with DataSet.open(tmp_path / "out", tmp_path / "rows.csv") as data_set:
        data_set.pending(rows, [(old.digest, "00001")])
    assert (new.id, old.id) == ("00002", "00001")


def test_a_label_is_no_edit_and_another_table_replaces_nothing(rows_of, tmp_path):
    def begin(text, name="rows.csv"):
        rows = rows_of(f"id,prompt,image,seed,metadata[Scene]\n{text}", name)
        data_set = DataSet(tmp_path / "out", tmp_path / name)
        return data_set, rows, data_set.pending(rows)

    (tmp_path / "out/.mstar-batch").mkdir(parents=True)
    for name in "a.png", "out/a.mp4":
        (tmp_path / name).touch()
    data_set, (row,), _ = begin("a,x,a.png,7.0,k")
    row.suffix = "mp4"
    assert row.fields["seed"] == 7 and "would replace" in data_set.why_taken(row)
    data_set.add(row, {}, Path.touch)
    data_set, rows, pending = begin("a,x,a.png,7.0,kitchen")
    with data_set.filling(rows):
        line = json.loads((tmp_path / "out/manifest.jsonl").read_text())
    assert (pending, line["metadata"], line["inputs"]) == ([], {"Scene": "kitchen"}, {"image": "../a.png"})
    data_set, _, (row,) = begin("a,y", "other.csv")
    assert "a row of ../rows.csv" in data_set.why_taken(row)


class Killed(Exception):
    pass


@pytest.fixture
def fill(rows_of, tmp_path):
    """Writes each prompt as its row's file, and returns the ids of those made, or the faults."""

    def run(text, name="rows.csv", *, killed_after=None):
        def download(row, path):
            path.write_text(row.fields["prompt"])
            if row.id == killed_after:
                shutil.copytree(tmp_path / "out", tmp_path / "as killed")
                raise Killed

        rows = rows_of(f"id,prompt\n{text}".replace(" ", "\n"), name)
        with contextlib.suppress(Killed), DataSet.open(tmp_path / "out", tmp_path / name) as data_set:
            for row in (pending := data_set.pending(rows)):
                row.suffix = "mp4"
            if faults := [fault for row in pending if (fault := row.fault or data_set.why_taken(row))]:
                return faults
            with data_set.filling(rows):
                for row in pending:
                    data_set.add(row, {}, functools.partial(download, row))
        if killed_after:
            shutil.rmtree(tmp_path / "out")
            (tmp_path / "as killed").rename(tmp_path / "out")
        return [row.id for row in pending]

    return run


def test_an_edit_that_is_killed_and_undone_costs_only_the_files_that_it_has_replaced(fill, tmp_path):
    fill(right := "a,x b,x c,x d,x")
    fill("a,y b,y c,y d,y", killed_after="b")
    assert fill(right) == ["a", "b"] and fill(right) == []
    lines = [json.loads(each) for each in (tmp_path / "out/manifest.jsonl").read_text().splitlines()]
    made = sorted((each["id"], (tmp_path / "out" / each["file"]).read_text()) for each in lines)
    assert made == [(name, "x") for name in "abcd"]


def test_a_renamed_table_may_edit_its_rows_and_no_row_replaces_a_users_file(fill, tmp_path):
    fill("a,x 007,x")
    assert fill("a,y 007,x", "copy.csv") == ["a"]
    (tmp_path / "out/mine.mp4").touch()
    lost_zeros, foreign = fill("a,y 7,x mine,x", "copy.csv")
    assert "leading zeros" in lost_zeros and "would replace" in foreign


def test_saving_a_table_with_another_program_is_no_edit(rows_of):
    header = "id,prompt,seed,fps,generate_sound\n"
    typed, edited = rows_of(f"{header}1,6,-1,10,true\n2,6.0,-1,10,true")
    (saved,) = rows_of(f"{header}1.0,6,-1.0,10.0,TRUE")
    (as_json,) = rows_of('{"id": 1.0, "prompt": "6", "seed": -1, "fps": 10, "generate_sound": true}')
    assert (typed.id, typed.digest) == (saved.id, saved.digest) == (as_json.id, as_json.digest)
    assert typed.digest != edited.digest
    integers = {"a": "integer", "b": "integer"}
    assert with_decimal_points({"a": "2,0", "b": "1,000"}, integers) == {"a": "2.0", "b": "1,000"}


def test_an_input_that_changes_during_a_run_fails_its_row(rows_of, tmp_path):
    (tmp_path / "a.png").write_text("1")
    (row,) = rows_of("prompt,image\nx,a.png")
    row.check_inputs()
    (tmp_path / "a.png").write_text("2")
    with pytest.raises(ValueError, match="has changed since"):
        row.check_inputs()


def test_a_folder_in_use_or_with_a_foreign_manifest_is_refused(tmp_path):
    with (
        DataSet.open(tmp_path, "a"),
        pytest.raises(ConfigError, match="another"),
        DataSet.open(tmp_path, "a"),
    ):
        pass
    (tmp_path / "manifest.jsonl").write_text('{"mine": 1}\n')
    with pytest.raises(ConfigError, match=r"manifest\.jsonl:1"), DataSet.open(tmp_path, "a"):
        pass
