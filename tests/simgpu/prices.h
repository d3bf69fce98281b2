// What the work of a simulated card costs, in microseconds. cards.py describes the figures.
#pragma once
#include "ggml-impl.h"

// Speeds are in bytes or operations a microsecond. A speed of 0 makes that work free.
typedef struct {
    double graph_us, op_us, launch_us, copy_us;
    double memory, quantized, half, attention;
    double link, pageable, pinning;
    double host_memory, host_arithmetic;
} Prices;

// The lists of cells that an attention mask shows: one list for each sequence of a batch.
typedef struct {
    double total, longest, shortest;
} Lists;

extern Prices prices;

static inline double time_for(double amount, double speed) { return speed ? amount / speed : 0; }

Lists lists_in(const struct ggml_tensor *mask, const uint16_t *values);
int experts_used(int n_experts, int n_each, int64_t n_tokens);
bool is_kernel(const struct ggml_tensor *op);
double kernel_us(const struct ggml_tensor *op);
double attention_us(const struct ggml_tensor *op, Lists lists);
double host_experts_us(const struct ggml_tensor *op);
