"""Text and tables as people's editors and spreadsheets save them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asrun_verify.errors import Unreadable
from asrun_verify.readers.documents import read_csv, read_yaml
from asrun_verify.readers.text import decode

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_a_config_reads_the_same_in_each_encoding(encoding):
    data = "run_name: café – Müller\r\nlr: 0.1 # €5 an hour\r\n".encode(encoding)
    assert read_yaml(data) == {"run_name": "café – Müller", "lr": 0.1}


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize(
    "text",
    [
        "{% for m in messages %}<\uff5cUser\uff5c>{{ m.content }}<\uff5cend\u2581turn\uff5c>{% endfor %}",
        "# 学习率\nlr: 0.1\n",
        "learning_rate: 0.001\n" * 400 + "# café\n" + "weight_decay: 0.1\n" * 400,
        "",
    ],
    ids=["template", "chinese", "one accent", "empty"],
)
def test_unicode_is_never_taken_for_something_else(text, encoding):
    assert decode(text.encode(encoding)) == text


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")))
def test_any_utf_8_reads_as_itself(text):
    assert decode(text.encode()) == text


def test_bytes_that_are_no_text_are_refused():
    with pytest.raises(Unreadable, match="not text in UTF-8"):
        decode(b"\x81\xd8\xd8")


@pytest.mark.parametrize(
    "table",
    [
        "step,loss\n1,0.5\n",
        "step\tloss\n1\t0.5\n",
        "step|loss\n1|0.5\n",
        "step;loss\n1;0,5\n",
        '"step","loss"\n"1","0.5"\n',
        '"step";"loss"\n1;0,5\n',
        'step,"loss"\n1,0.5\n',
        "step, loss\n1, 0.5\n",
        "step,loss,lr\n1,0.5\n",
        "step;loss;a, b\n1;0,5;\n",
        'step,loss,"a; b"\n1,0.5,\n',
    ],
)
def test_a_table_reads_the_same_in_each_dialect(table):
    assert read_csv(table.encode()) == [{"step": 1, "loss": 0.5}]


@pytest.mark.parametrize(("table", "rows"), [("loss\n0.5\n", [{"loss": 0.5}]), ("", [])])
def test_a_table_may_have_one_column_or_none(table, rows):
    assert read_csv(table.encode()) == rows
