"""The speeds of the simulated cards, as llama.cpp reaches them.

`make bench ARGS="--rows sim-fit"` compares them with published runs. Those say nothing of copies,
of the host, or of an A100's or H100's attention and quantized matrices, which are estimates.
"""

from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Card:
    """A speed of 0 makes that work free."""

    memory_gb_s: float = 0
    quantized_tflops: float = 0  # of matrices
    half_tflops: float = 0  # of F16 matrices
    attention_tflops: float = 0
    graph_us: float = 0  # for each pass
    op_us: float = 0  # on the card, for each kernel
    launch_us: float = 0  # on the host, for each kernel of a graph that is not captured yet
    copy_us: float = 0  # for each call
    link_gb_s: float = 0  # between the card and pinned memory
    pageable_gb_s: float = 0  # between the card and other memory
    pinning_gb_s: float = 0  # to pin memory and release it
    host_gb_s: float = 0  # of the CPU, for experts that lie there
    host_tflops: float = 0

    @property
    def environment(self) -> dict[str, str]:
        return {f"SIM_{name.upper()}": str(value) for name, value in asdict(self).items()}


def _in_a_desktop(memory_gb_s: float, quantized: float, half: float, attention: float) -> Card:
    """A card on PCIe 4, beside a CPU with two channels of DDR5."""
    return Card(
        memory_gb_s=memory_gb_s,
        quantized_tflops=quantized,
        half_tflops=half,
        attention_tflops=attention,
        graph_us=10,
        op_us=1.2,
        launch_us=2.5,
        copy_us=4,
        link_gb_s=25,
        pageable_gb_s=12,
        pinning_gb_s=20,
        host_gb_s=60,
        host_tflops=2,
    )


RTX_3090 = _in_a_desktop(memory_gb_s=850, quantized=90, half=70, attention=42)
RTX_4090 = _in_a_desktop(memory_gb_s=950, quantized=290, half=200, attention=165)
A100 = _in_a_desktop(memory_gb_s=1250, quantized=110, half=100, attention=130)
H100_PCIE = _in_a_desktop(memory_gb_s=1450, quantized=220, half=160, attention=180)

FREE_CARD = Card()
# A test's tiny model would take no time on a real card, and nothing would overlap with its steps.
TEST_CARD = Card(graph_us=600, link_gb_s=25, pageable_gb_s=25)
