"""CSV bodies for a model whose only feature is a text."""

import numpy as np
import pytest

from knnserve.schema.schema import Schema
from knnserve.schema.text import TextFeature
from knnserve.text.encoder import TextEncoder
from knnserve.text.vocabulary import fit_vocabulary
from knnserve.validation.csv_input import stream_csv_body
from knnserve.validation.raw_texts import extract_table_texts


def read_texts(body):
    vocabulary = fit_vocabulary(["lost card"])
    encoder = TextEncoder(vocabulary, np.ones((len(vocabulary), 2)))
    schema = Schema([TextFeature("body", encoder=encoder)])
    tables = stream_csv_body(schema, body.encode(), None)
    return [text for table in tables for text in extract_table_texts(schema, table)["body"]]


@pytest.mark.parametrize(
    ("body", "expected_texts"),
    [
        ("body\nlost, card\nhelp\n\n \n", ["lost, card", "help"]),
        ("body\r\nlost card\r\n\r\n", ["lost card"]),
        ("body\nlost card\n\nhelp\n\n", ["lost card", "", "help"]),
        ('body\nlost card\n""\n\n', ["lost card", ""]),
        ('body\n"lost\n\ncard\n\n"\n\n', ["lost\n\ncard\n\n"]),
    ],
)
def test_only_blank_lines_at_the_end_are_not_rows(body, expected_texts):
    assert read_texts(body) == expected_texts


def test_blank_lines_keep_their_index_across_blocks():
    texts = (["lost card " * 20] + [""] * 30) * 3000 + ["help"]
    actual = read_texts("\n".join(["body", *texts, "", ""]))
    assert [*map(bool, actual)] == [*map(bool, texts)]


@pytest.mark.parametrize(
    "body", [',body\n0,"lost, card"\n1,help\n', 'body,\n"lost, card",\nhelp,\n']
)
def test_unnamed_column_is_not_part_of_the_text(body):
    assert read_texts(body) == ["lost, card", "help"]
