// Passes on llama.cpp's two reports of memory, each of which comes as a std::map.

#include "shim.h"

#include "llama-ext.h"

void slotpool_context_memory(struct llama_context * context, slotpool_on_buffer report) {
    for (const auto & [buffer_type, sizes] : llama_get_memory_breakdown(context)) {
        report(buffer_type, sizes.model, sizes.context, sizes.compute);
    }
}

void slotpool_projector_memory(
    const char * path, struct mtmd_context_params params, slotpool_on_device report,
    int * max_image_tokens, bool * non_causal) {
    const mtmd_memory_usage usage = mtmd_get_memory_usage(path, params);
    for (const auto & [device, n_bytes] : usage.backend_mem_usage) {
        report(device, n_bytes);
    }
    *max_image_tokens = usage.image_max_tokens;
    *non_causal = usage.use_non_causal;
}
