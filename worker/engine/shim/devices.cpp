// Fills in and reads the structs that describe devices and the placement of tensors.

#include "shim.h"

const char * slotpool_device_pci_id(ggml_backend_dev_t device) {
    ggml_backend_dev_props properties = {};
    ggml_backend_dev_get_props(device, &properties);
    return properties.device_id;
}

struct ggml_context * slotpool_scratch_context(void) {
    ggml_init_params params = {};
    params.mem_size = 32 * ggml_tensor_overhead();
    params.no_alloc = true;
    return ggml_init(params);
}

void * slotpool_tensor_overrides_new(
    const char ** patterns, ggml_backend_buffer_type_t * buffer_types, size_t n) {
    auto * overrides = new llama_model_tensor_buft_override[n + 1]();  // an empty one ends it
    for (size_t i = 0; i < n; i++) {
        overrides[i].pattern = patterns[i];
        overrides[i].buft = buffer_types[i];
    }
    return overrides;
}

void slotpool_tensor_overrides_free(void * overrides) {
    delete[] static_cast<llama_model_tensor_buft_override *>(overrides);
}
