"""llama.cpp's back ends that can hide GPUs from a process, with the variable that does it."""

VARIABLES = {
    "CUDA": "CUDA_VISIBLE_DEVICES",
    "ROCm": "HIP_VISIBLE_DEVICES",
    "Vulkan": "GGML_VK_VISIBLE_DEVICES",
}
# HIP takes an empty list for no setting, and then reads CUDA's.
NO_GPUS = dict.fromkeys(VARIABLES.values(), "") | {VARIABLES["ROCm"]: "-1"}
