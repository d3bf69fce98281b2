"""The environment variables that hide GPUs from a process, by llama.cpp back end."""

VARIABLES = {
    "CUDA": "CUDA_VISIBLE_DEVICES",
    "ROCm": "HIP_VISIBLE_DEVICES",
    "Vulkan": "GGML_VK_VISIBLE_DEVICES",
}
# HIP takes an empty list for no setting, and then reads CUDA's.
NO_GPUS = dict.fromkeys(VARIABLES.values(), "") | {VARIABLES["ROCm"]: "-1"}
