"""What the BERT converter keeps of a classifier's labels."""

from pathlib import Path
from typing import Any

import pytest
from gguf import GGUFReader

from tests.reference.bert import write_classifier
from worker.models.errors import ModelError
from worker.models.gguf_file import read_parts
from worker.models.resolve import resolve

pytestmark = pytest.mark.usefixtures("cache")


def convert(folder: Path, n_labels: int, **settings: Any) -> Path:
    return resolve(path=str(write_classifier(folder / "model", n_labels, **settings)))


def test_labels_keep_their_order_and_their_problem_type(tmp_path: Path) -> None:
    labels = {"1": "second", "0": "first"}
    path = convert(tmp_path, 2, id2label=labels, problem_type="multi_label_classification")
    fields = GGUFReader(path).fields
    assert fields["bert.classifier.output_labels"].contents() == ["first", "second"]
    assert fields["slotpool.problem_type"].contents() == "multi_label_classification"


def test_a_head_with_two_outputs_needs_no_labels_in_its_config(tmp_path: Path) -> None:
    assert len(read_parts(convert(tmp_path, 2))[0].metadata["bert.classifier.output_labels"]) == 2


@pytest.mark.parametrize("labels", [None, {"0": "relevance"}])
def test_a_head_with_one_output_adds_no_metadata(tmp_path: Path, labels: object) -> None:
    metadata = read_parts(convert(tmp_path, 1, id2label=labels, problem_type="regression"))[
        0
    ].metadata
    assert not {"bert.classifier.output_labels", "slotpool.problem_type"} & metadata.keys()


@pytest.mark.parametrize(
    ("labels", "words"),
    [({"0": "a", "2": "b"}, "each label from 0 to 1"), ({"0": "a", "1": "b"}, "has shape")],
)
def test_labels_that_do_not_fit_the_head_are_refused(
    tmp_path: Path, labels: object, words: str
) -> None:
    with pytest.raises(ModelError, match=words):
        convert(tmp_path, 3, id2label=labels)
