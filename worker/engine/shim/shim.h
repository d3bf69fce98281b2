// The shim: a C interface to the parts of llama.cpp that have a C++ one, or that need the layout
// of a struct which the bindings do not describe. It is compiled against each engine's own headers.
//
// Python declares these functions with `declare` in library.py, which checks each signature.
// A function whose meaning changes must get a new name, so that an older engine is refused.

#pragma once

#include "ggml-backend.h"
#include "ggml.h"
#include "llama.h"
#include "mtmd-helper.h"
#include "mtmd.h"

#define SLOTPOOL_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// abi_table.cpp

// Return a line of text for each function, struct, field and constant in the headers above.
SLOTPOOL_API const char * slotpool_abi_table(void);

// devices.cpp

// Return a device's PCI id, or NULL.
SLOTPOOL_API const char * slotpool_device_pci_id(ggml_backend_dev_t device);
// Return a context for a few tensors that have a shape and no data.
SLOTPOOL_API struct ggml_context * slotpool_scratch_context(void);
// Return an array for `llama_model_params.tensor_buft_overrides`. It points at the given patterns.
SLOTPOOL_API void * slotpool_tensor_overrides_new(
    const char ** patterns, ggml_backend_buffer_type_t * buffer_types, size_t n);
SLOTPOOL_API void slotpool_tensor_overrides_free(void * overrides);

// memory.cpp

typedef void (*slotpool_on_buffer)(
    ggml_backend_buffer_type_t buffer_type, size_t weights, size_t cache, size_t compute);
typedef void (*slotpool_on_device)(ggml_backend_dev_t device, size_t n_bytes);

// Report the bytes that a context and its model take in each buffer type.
SLOTPOOL_API void slotpool_context_memory(struct llama_context * context, slotpool_on_buffer report);
// Report the bytes that a projector would take on each device, without loading it.
SLOTPOOL_API void slotpool_projector_memory(
    const char * path, struct mtmd_context_params params, slotpool_on_device report,
    int * max_image_tokens, bool * non_causal);

// sampler_hooks.cpp, which an engine may lack. top_k.py says what these are for.

struct slotpool_hooks;
typedef void (*slotpool_on_graph)(
    struct ggml_context * context, struct ggml_cgraph * graph, struct ggml_tensor * logits);
typedef void (*slotpool_callback)(void);

// Give each sequence a sampler that downloads nothing. Return NULL if llama.cpp refuses them.
// `on_reset` is called before a graph is built again, and `on_graph` once it has its logits.
SLOTPOOL_API struct slotpool_hooks * slotpool_hooks_attach(
    struct llama_context * context, int32_t n_sequences, slotpool_callback on_reset,
    slotpool_on_graph on_graph);
SLOTPOOL_API void slotpool_hooks_detach(struct llama_context * context, int32_t n_sequences);
// Call `callback` when llama.cpp has asked the samplers for inputs so many times. 0 cancels that.
SLOTPOOL_API void slotpool_hooks_on_inputs(
    struct slotpool_hooks * hooks, int32_t n_calls, slotpool_callback callback);
// Copy a tensor's description into one of 3 places that outlive its graph, and return the copy.
SLOTPOOL_API struct ggml_tensor * slotpool_hooks_keep(
    struct slotpool_hooks * hooks, int32_t place, const struct ggml_tensor * tensor);
SLOTPOOL_API ggml_backend_buffer_t slotpool_tensor_buffer(const struct ggml_tensor * tensor);

#ifdef __cplusplus
}
#endif
