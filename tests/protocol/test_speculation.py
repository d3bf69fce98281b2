import pytest

from protocol.launch import values
from protocol.launch.model import ModelSettings
from protocol.launch.speculation import DraftFiles, choose_sources, named_sources
from tests.gateway.config.test_flags import read

HEADED = DraftFiles(has_head=True)
SMALL = DraftFiles(draft_is_model=True)
LOOKUPS = "prediction context replies"


@pytest.mark.parametrize(
    ("kinds", "draft", "files", "sources", "warning"),
    [
        ("ngram", "", HEADED, LOOKUPS, ""),
        ("none", "", HEADED, "", ""),
        ("ngram-map-k4v", "", HEADED, "prediction context", ""),
        ("draft-mtp", "", HEADED, "prediction mtp", ""),
        ("MTP, ngram_mod", "", HEADED, f"{LOOKUPS} mtp", ""),
        ("draft-mtp", "d", DraftFiles(draft_has_head=True), "prediction mtp", ""),
        ("ngram", "d", DraftFiles(draft_has_head=True), f"{LOOKUPS} mtp", ""),
        ("ngram", "d", SMALL, f"{LOOKUPS} model", ""),
        ("draft-simple", "d", SMALL, "prediction model", ""),
        ("draft-mtp", "", DraftFiles(), LOOKUPS, "no nextn tensors"),
        ("draft-simple", "", HEADED, LOOKUPS, "give one with -md"),
        ("none", "d", SMALL, "", "--spec-type is none"),
        ("ngram", "d", DraftFiles(), LOOKUPS, "neither a whole model nor an MTP head"),
        ("ngram", "d", DraftFiles(False, False, True, True), LOOKUPS, "it is recurrent"),
    ],
)
def test_the_sources_are_those_named_that_can_work(kinds, draft, files, sources, warning):
    settings = ModelSettings(speculation=values.parse_spec_types(kinds), draft_model=draft)
    choice = choose_sources(settings, files)
    assert choice.sources == {*sources.split()}
    assert [warning in each for each in choice.warnings] == [True] * bool(warning)


def test_a_kind_that_we_lack_is_refused_with_those_that_we_have():
    with pytest.raises(ValueError, match=r"draft-eagle3 is not supported; choose from .*draft-mtp"):
        values.parse_spec_types("ngram-mod,draft-eagle3")


@pytest.mark.parametrize(
    ("line", "sources"),
    [
        ("", "context replies"),
        ("--spec-type draft-mtp --spec-type ngram-simple", "context mtp"),
        ("--spec-type draft-mtp --spec-default", "context replies mtp"),
        ("--spec-type ngram-mod --spec-type none", ""),
        ("--spec-type none --spec-default", ""),
        ("--spec-type ngram --spec-type none --spec-type draft-mtp", "mtp"),
    ],
)
def test_kinds_add_up_and_none_takes_back_those_before_it(line, sources):
    assert named_sources(read(ModelSettings, line)) == {*sources.split()}
