"""The sampler stages that llama.cpp runs."""

from scripts.gpu_check.symbols import called_symbols


def test_the_check_of_a_builds_symbols_sees_the_samplers():
    assert {"llama_sampler_init_dry", "llama_sampler_init_top_p"} <= called_symbols()
