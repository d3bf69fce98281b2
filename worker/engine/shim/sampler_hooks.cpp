// Samplers that sample nothing. They only use llama.cpp's hooks to reach a step's graph.

#include "shim.h"

struct slotpool_hooks {
    slotpool_callback on_reset = nullptr;
    slotpool_on_graph on_graph = nullptr;
    slotpool_callback on_inputs = nullptr;
    int32_t n_calls_left = 0;
    bool has_graph = false;
    llama_sampler_i first = {};  // the sampler of sequence 0, which watches the graph
    llama_sampler_i others = {};
    ggml_tensor kept[3] = {};
};

namespace {

slotpool_hooks & hooks_of(llama_sampler * sampler) {
    return *static_cast<slotpool_hooks *>(sampler->ctx);
}

bool accept_any_device(llama_sampler *, ggml_backend_buffer_type_t, uint32_t) {
    return true;
}

void download_nothing(llama_sampler *, ggml_context *, ggml_cgraph *, llama_sampler_data * data) {
    data->logits = nullptr;
}

// The row to sample is a view of a padded copy of the logits. In a trial graph it is a bare tensor.
void report_graph(
    llama_sampler * sampler, ggml_context * context, ggml_cgraph * graph, llama_sampler_data * data) {
    slotpool_hooks & hooks = hooks_of(sampler);
    ggml_tensor * padded = data->logits->view_src;
    if (padded && padded->src[0] && !hooks.has_graph) {
        hooks.has_graph = true;
        hooks.on_graph(context, graph, padded->src[0]);
    }
    data->logits = nullptr;
}

void forget_graph(llama_sampler * sampler) {
    hooks_of(sampler).has_graph = false;
    hooks_of(sampler).on_reset();
}

void count_input(llama_sampler * sampler) {
    slotpool_hooks & hooks = hooks_of(sampler);
    if (hooks.n_calls_left > 0 && --hooks.n_calls_left == 0) {
        hooks.on_inputs();
    }
}

}  // namespace

// The hooks and their samplers are never freed, as a worker's context lasts until its process ends.
struct slotpool_hooks * slotpool_hooks_attach(
    struct llama_context * context, int32_t n_sequences, slotpool_callback on_reset,
    slotpool_on_graph on_graph) {
    auto * hooks = new slotpool_hooks();
    hooks->on_reset = on_reset;
    hooks->on_graph = on_graph;
    hooks->others.backend_init = accept_any_device;
    hooks->others.backend_apply = download_nothing;
    hooks->others.backend_set_input = count_input;
    hooks->first = hooks->others;
    hooks->first.backend_apply = report_graph;
    hooks->first.backend_reset = forget_graph;

    llama_sampler_chain_params params = llama_sampler_chain_default_params();
    params.no_perf = true;
    // Every sequence needs one, as an output of a sequence with no sampler brings all rows down.
    for (int32_t sequence = 0; sequence < n_sequences; sequence++) {
        llama_sampler * chain = llama_sampler_chain_init(params);
        llama_sampler_i * calls = sequence == 0 ? &hooks->first : &hooks->others;
        llama_sampler_chain_add(chain, llama_sampler_init(calls, hooks));
        if (!llama_set_sampler(context, sequence, chain)) {
            slotpool_hooks_detach(context, sequence);
            return nullptr;
        }
    }
    return hooks;
}

void slotpool_hooks_detach(struct llama_context * context, int32_t n_sequences) {
    for (int32_t sequence = 0; sequence < n_sequences; sequence++) {
        llama_set_sampler(context, sequence, nullptr);
    }
}

void slotpool_hooks_on_inputs(
    struct slotpool_hooks * hooks, int32_t n_calls, slotpool_callback callback) {
    hooks->n_calls_left = n_calls;
    hooks->on_inputs = callback;
}

struct ggml_tensor * slotpool_hooks_keep(
    struct slotpool_hooks * hooks, int32_t place, const struct ggml_tensor * tensor) {
    ggml_tensor & copy = hooks->kept[place];
    copy = *tensor;
    copy.view_src = nullptr;
    return &copy;
}

ggml_backend_buffer_t slotpool_tensor_buffer(const struct ggml_tensor * tensor) {
    return tensor->buffer;
}
