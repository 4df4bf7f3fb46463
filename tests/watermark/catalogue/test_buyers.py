from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.watermark.catalogue.buyers import read_buyers
from nerfstudio_protect.watermark.ledger import Ledger

BUYERS = ["ACME, order 1042", "Zoë; 5\u2033 prints"]
EMBED_ARGUMENTS = ("embed", "scene.ply", "-o", "sold", "--key", "studio.key", "--buyers", "list.csv", "--workers", 1)
SAME_NAME_CSV = "No,Buyer,Email\n7,Kim Lee,kim@a.example\n8,Kim Lee,lee@b.example\n"
GIFT_MESSAGES_CSV = "No,Buyer,Message\n7,Ann,Enjoy\n8,Ben,Enjoy\n"


@pytest.mark.parametrize(
    "text",
    [
        'buyer\n"ACME, order 1042"\nZoë; 5\u2033 prints\n',
        "\ufeffBuyer\r\nACME, order 1042\r\nZoe\u0308;  5\u2033 prints \r\n\r\nACME,\xa0order 1042",
        'No.;Buyer ;Paid\r\n1;ACME, order 1042;1,5\r\n;;\r\n2;"Zoë; 5\u2033 prints";\r\n',
        'sep=,\n"id","message"\na,"ACME,\norder 1042"\nb, Zoë; 5\u2033 prints,,\n,\n',
        "Orders, January\t\r\t\rid\tbuyer\r1\tACME, order 1042\r2\tZoë; 5\u2033 prints\r",
        'Buyer\n\nid, buyer, price\n1, "ACME, order 1042", 5\nid, buyer, price\n2, Zoë; 5\u2033 prints, 6\n',
    ],
)
def test_spreadsheet_variants_produce_the_same_buyers(text, tmp_path):
    (tmp_path / "list.csv").write_bytes(text.encode())
    assert read_buyers(tmp_path / "list.csv") == BUYERS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("buyer\nZoë".encode("cp1252"), "CSV UTF-8"),
        ("buyer\nZoë".encode("utf-16"), "CSV UTF-8"),
        (b"ACME\nOther\n", 'no column is named "buyer"'),
        (b"", 'no column is named "buyer"'),
        (b"buyer\n", "no buyers"),
        (b"id,buyer\n1,ACME, Inc.\n", "line 2 .*more cells"),
        (b"id,buyer\n1,a\n2,\n", "line 3 .*empty"),
        (b'buyer\n"ACME\nOther\n', "line 2 .*quotes"),
        (b"buyer,id,Buyer\na,1,b\n", '2 columns named "buyer"'),
        (b"buyer,price\nACME, Inc.\nBob,80\n", "line 2 .*unquoted"),
        (b"buyer\n1.23457E+11\n", "line 2 .*as text"),
        (b"buyer\na\n#N/A\n", "line 3 .*#N/A"),
        (b"buyer,price\na,1\nGrand Total:,1\n", "line 3.*totals"),
        (b"buyer,price\na,1\nTotal (1 order),1\n", "line 3.*totals"),
        (b"id;buyer;price\n1;a;1\nSumme;1;1\n", "line 3.*totals"),
        (b"id;buyer;price\n7;a;1,50 EUR\n8;b;2 EUR\n;All customers;3,50 EUR\n", "line 4.*totals"),
    ],
)
def test_invalid_list_names_the_cause(content, cause, tmp_path):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(UnreadableFileError, match=cause):
        read_buyers(tmp_path / "list.csv")


def test_complete_last_row_that_equals_the_sum_is_a_buyer(tmp_path):
    (tmp_path / "list.csv").write_text("id,buyer,price\n1,a,10\n2,b,10\n3,c,20\n")
    assert read_buyers(tmp_path / "list.csv") == ["a", "b", "c"]


def test_name_that_starts_like_a_totals_label_is_a_buyer(tmp_path):
    (tmp_path / "list.csv").write_text("buyer\nTotal Recall Studios\nSumner\n")
    assert read_buyers(str(tmp_path / "list.csv")) == ["Total Recall Studios", "Sumner"]


@given(st.lists(st.sampled_from(["buyer", "sep=", "a", '"', ",", ";", "\t", " ", "\n", "\r", "\0", "\x1f", "\x0b"])))
def test_arbitrary_text_parses_or_raises_an_error_with_the_path(tmp_path_factory, tokens):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("".join(tokens))
    try:
        assert all(buyer.strip() for buyer in read_buyers(path))
    except UnreadableFileError as error:
        assert "any.csv" in str(error)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (SAME_NAME_CSV, "", "lines 2, 3 differ"),
        (GIFT_MESSAGES_CSV, "", 'lines 2 to 3; choose from "No", "Buyer", "Message" with --column'),
        ("buyer,price\nInitech, job 1\nInitech, job 2\n", "", "line 2 may have an unquoted"),
        ("buyer,price\nAnn,10\nBen,20\nTOTAL,30\n", "", "line 4"),
        (SAME_NAME_CSV, "--column buyer phone", '0 columns named "phone"'),
        ('a,b\n"x, y",z\nx,"y, z"\n', "--column a b", "lines 2, 3 differ"),
    ],
)
def test_embed_rejects_an_ambiguous_list(text, options, cause, key_workspace, run_cli):
    Path("list.csv").write_text(text)
    exit_status, stdout, stderr = run_cli(*EMBED_ARGUMENTS, *options.split())
    assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr
    assert not Path("sold").exists()


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        (SAME_NAME_CSV, ["BUYER", "no"], ["Kim Lee, 7", "Kim Lee, 8"]),
        (GIFT_MESSAGES_CSV, ["Buyer"], ["Ann", "Ben"]),
        ("Order ID;Item\n7;bust\n7;angel\n8;bust\n", ["order id"], ["7", "8"]),
    ],
)
def test_column_option_produces_each_order_one_copy(text, columns, expected, key_workspace, run_cli):
    Path("list.csv").write_text(text)
    assert run_cli(*EMBED_ARGUMENTS, "--column", *columns)[0] == 0
    assert [entry.message for entry in Ledger(key_workspace).entries()] == expected
    assert len({path.read_bytes() for path in Path("sold").glob("*/scene.ply")}) == 2
