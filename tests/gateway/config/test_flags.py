import logging
import math
import signal
from pathlib import Path

import pytest

from gateway.config.command import answer_help, read_command
from gateway.config.flags import SettingsError, build
from gateway.config.inert import INERT_FLAGS, REFUSAL_ADVICE
from gateway.config.logs import LogSettings
from gateway.config.settings import ChatSettings, ServerSettings
from gateway.host import HostSettings
from protocol.launch.model import CacheType, ModelSettings, Switch
from protocol.launch.values import ALL_LAYERS
from protocol.model import Adapter, Purpose
from protocol.options import declared
from protocol.params import Params
from protocol.stages import Stage

OWNERS = (ServerSettings, ChatSettings, Params)
FIELDS = [field for owner in (ModelSettings, LogSettings, *OWNERS) for field in declared(owner)]


def command(line, **environment):
    arguments = line.split() if isinstance(line, str) else line
    return read_command(arguments, *OWNERS, environment=environment)


def read(owner, line, **environment):
    return build(owner, command(line, **environment).shared)


def refusal(line, **environment):
    with pytest.raises(SettingsError) as caught:
        command(line, **environment)
    return str(caught.value)


@pytest.mark.parametrize(
    ("short", "long", "text", "name", "value"),
    [
        ("-m", "--model", "a.gguf", "model", "a.gguf"),
        ("-hf", "--hf-repo", "o/n:Q4_0", "hf_repo", "o/n:Q4_0"),
        ("-a", "--alias", "one,two", "aliases", ("one", "two")),
        ("-c", "--ctx-size", "2048", "n_ctx", 2048),
        ("-np", "--parallel", "4", "n_slots", 4),
        ("-b", "--batch-size", "64", "n_batch", 64),
        ("-ub", "--ubatch-size", "32", "n_ubatch", 32),
        ("-t", "--threads", "-1", "threads", -1),
        ("-ngl", "--n-gpu-layers", "all", "n_gpu_layers", ALL_LAYERS),
        ("-fa", "--flash-attn", "0", "flash_attention", Switch.OFF),
        ("-ctk", "--cache-type-k", "Q8_0", "cache_type_k", CacheType.Q8_0),
        ("-ts", "--tensor-split", "3/1", "tensor_split", (3, 1)),
        ("-ot", "--override-tensor", "exps=CPU", "tensor_overrides", (("exps", "CPU"),)),
    ],
)
def test_every_spelling_of_a_flag_means_the_same(short, long, text, name, value):
    underscored = "--" + long[2:].replace("-", "_")
    for line in ([short, text], [long, text], [underscored, text], [f"{underscored}={text}"]):
        assert read(ModelSettings, line) == ModelSettings(**{name: value})


def test_no_spelling_or_variable_has_two_meanings():
    names = [name for f in FIELDS for name in (*f.option.spellings, f.option.env) if name]
    assert len(names) == len(set(names))
    assert set(names) & {*INERT_FLAGS, *REFUSAL_ADVICE} == {"--slots"}


def test_sampling_flags_set_the_defaults_of_requests():
    line = r"--temp 0.2 -n -1 -l 5+1 -l 6-inf --sampling-seq kt -r a\nb -r --x --top-p 7"
    assert read(Params, line) == Params(
        temperature=0.2,
        logit_bias=((5, 1), (6, -math.inf)),
        samplers=(Stage.TOP_K, Stage.TEMPERATURE),
        stop=("a\nb", "--x"),
        top_p=1,
    )


def test_an_empty_reverse_prompt_is_no_stop_string():
    assert read(Params, ["-r", ""]).stop == ()


def test_flash_attention_may_stand_alone_as_in_old_scripts():
    assert read(ModelSettings, "-fa -c 512") == ModelSettings(flash_attention=Switch.ON, n_ctx=512)
    assert read(ModelSettings, "-fa").flash_attention is Switch.ON


def test_the_last_use_of_a_flag_wins_and_lists_add_up():
    model = read(ModelSettings, "-c 1 -c 2 --no-mmap --mmap --lora a,b --lora-scaled c:-0.5")
    assert (model.n_ctx, model.mmap) == (2, True)
    assert model.all_adapters == (Adapter("a", 1), Adapter("b", 1), Adapter("c", -0.5))


def test_rank_pooling_makes_an_embedder_a_reranker():
    assert read(ModelSettings, "--embeddings").purpose is Purpose.EMBEDDING
    assert read(ModelSettings, "--embeddings --pooling rank").purpose is Purpose.RERANK


def test_a_preset_stands_for_flags_that_later_ones_override():
    line = "--fim-qwen-7b-spec -ub 256"
    assert read(ServerSettings, line).port == 8012
    assert read(ModelSettings, line) == ModelSettings(
        hf_repo="ggml-org/Qwen2.5-Coder-7B-Q8_0-GGUF",
        draft_hf_repo="ggml-org/Qwen2.5-Coder-0.5B-Q8_0-GGUF",
        n_batch=1024,
        n_ubatch=256,
    )


def test_a_tilde_that_the_shell_left_alone_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    model = read(
        ModelSettings, "--lora ~/a,~/b --model=~/m.gguf", LLAMA_ARG_SLOT_SAVE_PATH="~/slots"
    )
    assert (model.model, model.slot_save_path) == ("/home/me/m.gguf", "/home/me/slots")
    assert [adapter.path for adapter in model.adapters] == ["/home/me/a", "/home/me/b"]


def test_variables_set_values_and_flags_override_them():
    environment = {"LLAMA_ARG_CTX_SIZE": "512", "LLAMA_ARG_N_PARALLEL": "2", "LLAMA_ARG_BATCH": ""}
    assert read(ModelSettings, "-np 8", **environment) == ModelSettings(n_ctx=512, n_slots=8)


def test_a_model_on_the_command_line_replaces_the_whole_source_in_the_environment():
    model = read(ModelSettings, "-m a.gguf", LLAMA_ARG_HF_REPO="o/n", LLAMA_ARG_HF_FILE="b.gguf")
    assert model == ModelSettings(model="a.gguf")


@pytest.mark.parametrize(
    ("environment", "mapped"),
    [
        ({"LLAMA_ARG_MMAP": "enabled"}, True),
        ({"LLAMA_ARG_MMAP": "OFF"}, False),
        ({"LLAMA_ARG_NO_MMAP": "0"}, True),
        ({"LLAMA_ARG_NO_MMAP": "1", "LLAMA_ARG_MMAP": "1"}, False),
    ],
)
def test_a_negative_variable_turns_a_switch_off_unless_it_is_false(environment, mapped):
    assert read(ModelSettings, "", **environment).mmap is mapped


@pytest.mark.parametrize(
    ("line", "environment", "off"),
    [
        ("--slots", {}, False),
        ("--no-slots --slots", {}, False),
        ("--slots --no-slots", {}, True),
        ("", {"LLAMA_ARG_ENDPOINT_SLOTS": "0"}, True),
        ("", {"LLAMA_ARG_ENDPOINT_SLOTS": "1"}, False),
        ("", {"LLAMA_ARG_NO_ENDPOINT_SLOTS": "1"}, True),
        ("--slots", {"LLAMA_ARG_ENDPOINT_SLOTS": "0"}, False),
    ],
)
def test_the_slots_route_is_on_unless_the_last_word_turns_it_off(line, environment, off):
    assert read(ServerSettings, line, **environment).no_slots is off


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("--fit -c 5", {"n_ctx": 5}),
        (
            "-fit off -fitt 512/256 -fitc 8",
            {"refuses_misfits": False, "margins": (512, 256), "least_ctx": 8},
        ),
        ("-C 0x0A -Cr 4-5 -Cr -1", {"cpu_mask": (1, 3), "cpu_range": (4, 5, 0, 1)}),
        ("--prio 2 --numa isolate", {"priority": 2, "numa": "isolate"}),
        ("--n-cpu-ffn 3 --kv-unified-per-slot 9", {"n_cpu_ffn": 3, "slot_ctx": 9}),
        ("--device-draft CUDA1 -ngld all", {"draft_devices": ("CUDA1",), "draft_gpu_layers": -2}),
    ],
)
def test_flags_for_memory_and_cores(line, fields):
    assert build(ModelSettings, command(line).shared) == ModelSettings(**fields)


def test_what_changes_nothing_is_accepted_with_one_log_line(caplog):
    line = "--metrics --slots --jinja --jinja --cont_batching --cache-reuse 256 --prio-batch 1"
    given = command(f"{line} -c 512", LLAMA_ARG_JINJA="1", LLAMA_ARG_THREADS="2", HOME="/")
    with caplog.at_level(logging.INFO, "slotpool"):
        given.log_ignored()
    assert build(ModelSettings, given.shared) == ModelSettings(n_ctx=512, threads=2)
    assert caplog.messages == [
        "accepted, and changing nothing here: --metrics --slots --jinja --cont-batching"
        " --cache-reuse --prio-batch LLAMA_ARG_JINJA"
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--video-fps 2", "the flag --video-fps is not supported; this server reads no video"),
        ("--rpc x", "the flag --rpc is not supported; run slotpool-worker"),
        ("--control-vector x", "the flag --control-vector is not supported"),
        ("--ctx-sise 5", "did you mean --ctx-size?"),
        ("a.gguf", "'a.gguf' is not a flag; name a model with -m"),
        ("-c", "-c needs a value"),
        ("-c 8k", "-c '8k': write a whole number"),
        ("-c -5", "-c '-5': must be at least 0"),
        ("--port 70000", "--port '70000': must be at most 65535"),
        ("--temp nan", "--temp 'nan': write a number"),
        ("-ctk q3", "-ctk 'q3': choose from f32, f16"),
        ("-ngl many", "write a number, auto or all"),
        ("-ts 0,0", "write proportions"),
        ("--gpus 2-1", "write GPU numbers"),
        ("-l 5+inf", "write a token id and a signed bias"),
        ("--lora-scaled a.gguf 0.5", "write FILE:SCALE"),
        ("--override-kv a=1", "write KEY=TYPE:VALUE"),
        ("--samplers top_k;best", "'best' is no sampler"),
        ("--chat-template llama9", "or choose from bailing, "),
        ("--cors-headers a:b", "write names with commas"),
        ("--chat-template ./chat.jinja", "--chat-template-file"),
        ("--chat-template-kwargs []", "write a JSON object"),
        ("--api-key=", "it holds no key"),
        ("--grammar-file nowhere.gbnf", "--grammar-file: cannot read nowhere.gbnf"),
    ],
)
def test_a_refusal_names_the_flag_and_what_would_work(line, words):
    assert words in refusal(line)


def test_a_bad_variable_is_refused_by_its_own_name():
    assert refusal("", LLAMA_ARG_MLOCK="maybe") == "LLAMA_ARG_MLOCK 'maybe': write true or false"


def test_a_key_file_reads_the_same_from_windows(tmp_path: Path):
    (path := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone\r\n# two\r\n\r\nthree \r\n")
    assert read(ServerSettings, ["--api-key-file", str(path)]).file_keys == ("one", "three")
    assert read(ServerSettings, "", LLAMA_ARG_API_KEY_FILE=str(path)).file_keys == ("one", "three")


@pytest.fixture
def _restored_sigpipe():
    """Undo the help's SIGPIPE default, with which a later test's closed pipe would kill pytest."""
    before = signal.getsignal(signal.SIGPIPE)
    yield
    signal.signal(signal.SIGPIPE, before)


@pytest.mark.usefixtures("_restored_sigpipe")
def test_help_lists_every_flag_and_variable_within_100_columns(capsys):
    with pytest.raises(SystemExit) as ended:
        answer_help(["-c", "bad", "--help"], "usage", *OWNERS)
    text = capsys.readouterr().out
    assert ended.value.code == 0
    assert max(map(len, text.splitlines())) <= 100
    words = set(text.translate(str.maketrans(",;()", "    ")).split())
    assert {name for f in FIELDS for name in (*f.option.spellings, f.option.env) if name} <= words


@pytest.mark.usefixtures("_restored_sigpipe")
def test_a_workers_help_has_a_section_for_its_link(capsys):
    with pytest.raises(SystemExit):
        answer_help(["--help"], "usage", HostSettings)
    assert "Link to the gateway:" in capsys.readouterr().out.splitlines()


def test_what_compose_passes_on_is_read_as_its_writer_meant_it():
    variables = {
        "LLAMA_ARG_MODEL": '"my model.gguf"',
        "LLAMA_ARG_N_PARALLEL": "4  # slots\r",
        "LLAMA_ARG_NO_KV_OFFLOAD": "false",
    }
    wanted = ModelSettings(model="my model.gguf", n_slots=4, n_ctx=4096)
    assert read(ModelSettings, ["-c 4096"], **variables) == wanted


def test_comments_in_a_key_file_are_no_keys(tmp_path):
    (file := tmp_path / "keys").write_text("one  # for ci, and tests\n; old\n// older\nt#o,three\n")
    assert read(ServerSettings, ["--api-key-file", str(file)]).file_keys == ("one", "t#o", "three")


@pytest.mark.parametrize(("text", "fetches"), [("1", True), ("true", True), ("0", False)])
def test_a_variable_of_our_own_is_not_its_own_negation(text, fetches):
    assert read(ServerSettings, "", SLOTPOOL_MEDIA_URLS=text).media_urls is fetches
