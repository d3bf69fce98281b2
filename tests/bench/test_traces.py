import json
from random import Random
from statistics import mean

import pytest

from bench import traces
from bench.traces import TraceError


def line(n_prompt, *ids, **fields):
    request = {"timestamp": 0, "input_length": n_prompt, "output_length": 5, "hash_ids": ids}
    return json.dumps(request | fields)


def read(tmp_path, *lines, end="\n", encoding="utf-8"):
    (path := tmp_path / "trace.jsonl").write_bytes(end.join(lines).encode(encoding))
    return traces.read_trace(path)


def test_equal_ids_give_equal_tokens_and_a_turn_follows_the_one_that_it_goes_on_from(tmp_path):
    lines = line(1100, 0, 1, 2), line(600, 0, 3), line(1600, 0, 1, 4, 5), line(1700, 0, 1, 4, 6)
    first, other, second, _ = requests = read(tmp_path, *lines)
    assert [len(each.tokens) for each in requests] == [1100, 600, 1600, 1700]
    assert first.tokens[:1024] == second.tokens[:1024]
    assert first.tokens[1024:1030] != second.tokens[1024:1030]
    assert first.tokens[:512] == other.tokens[:512]
    assert traces.earlier_turns(requests) == [None, None, 0, 2]
    assert traces.fewest_tokens(requests) == 1100 + 88 + 576 + 164


def test_a_file_from_windows_reads_as_a_clean_one(tmp_path):
    lines = line(600, 0, 1), "", line(9, 2), ""
    assert read(tmp_path, *lines, end="\r\n", encoding="utf-8-sig") == read(tmp_path, *lines)
    with pytest.raises(TraceError, match="save it as UTF-8"):
        read(tmp_path, *lines, encoding="utf-16")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"input_length": 5,', "Invalid JSON"),
        ("[]", "should be an object"),
        ('{"input_length": 5, "hash_ids": [1]}', "output_length: Field required"),
        (line(0), "input_length: Input should be greater than 0"),
        (line(9, "a"), "hash_ids: 0: Input should be a valid integer"),
        (line(600, 0), "600 tokens take 2 blocks of 512, but hash_ids has 1"),
    ],
)
def test_a_bad_line_is_named(tmp_path, bad, cause):
    with pytest.raises(TraceError, match=f"trace.jsonl, line 3: .*{cause}"):
        read(tmp_path, line(9, 0), "", bad)


def test_samples_hold_whole_conversations_and_together_the_whole_trace(tmp_path):
    requests = read(tmp_path, *(line(600, 0, 1 + n % 50) for n in range(500)))
    samples = [traces.sample_of(requests, number) for number in range(3)]
    assert sum(map(len, samples)) == 500
    assert all(len(sample) % 10 == 0 for sample in samples)
    with pytest.raises(TraceError, match="samples 0 to 2"):
        traces.sample_of(requests, 3)


def test_a_generated_trace_has_the_public_ones_lengths_and_sharing():
    samples = [traces.generate_chats(Random(seed)) for seed in range(40)]
    requests = [request for sample in samples for request in sample]
    assert mean(each.n_prompt for each in requests) == pytest.approx(12_035, rel=0.15)
    assert mean(each.n_reply for each in requests) == pytest.approx(343, rel=0.1)
    computed = sum(map(traces.fewest_tokens, samples)) / sum(each.n_prompt for each in requests)
    assert computed == pytest.approx(0.63, abs=0.05)


def test_an_agents_branches_all_go_on_from_one_turn():
    requests = traces.generate_agents(Random(0), 1, 30_000)
    assert requests[0].n_prompt == 30_000
    assert traces.earlier_turns(requests)[:7] == [None, 0, 1, 2, 3, 3, 3]
