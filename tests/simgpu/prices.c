// Prices each op by its bytes and its arithmetic, after the kernels of llama.cpp's CUDA back end.
#include "prices.h"

#define MASKED 0xFC00      // minus infinity in F16
#define MASK_STRIDE 256    // attention skips padding in steps of so many cells
#define SCAN_US 0.3        // for each such step
#define LIST_SHARE 4       // one list gets at most so many times its equal share of the card
#define UNHIDDEN 0.6       // of the lesser of reading and arithmetic, which the greater does not hide
#define EXPERT_TILE 128    // an expert computes a whole tile of tokens, however few chose it
#define EXPERT_KERNELS 12  // a batch's tokens are sorted by expert, at the price of so many launches
#define SCALAR_SLOWNESS 20 // of a recurrence, against the tensor cores

Prices prices;

static double greater_of(double reading, double arithmetic) {
    return MAX(reading, arithmetic) + UNHIDDEN * MIN(reading, arithmetic);
}

static double bytes_of(const struct ggml_tensor *t) {
    return t ? (double)ggml_row_size(t->type, t->ne[0]) * t->ne[1] * t->ne[2] * t->ne[3] : 0;
}

static double speed_for(const struct ggml_tensor *weights) {
    return ggml_is_quantized(weights->type) ? prices.quantized : prices.half;
}

// Routing is uneven: 512 tokens reach two thirds of the experts, and only long passes reach all.
int experts_used(int n_experts, int n_each, int64_t n_tokens) {
    double popular = MAX(n_experts * (0.62 + 0.38 * n_tokens / (n_tokens + 4096.0)), n_each);
    return lround(popular * (1 - pow(1 - n_each / popular, n_tokens)));
}

Lists lists_in(const struct ggml_tensor *mask, const uint16_t *values) {
    int64_t n_lists = mask->ne[3];
    Lists lists = {0, 0, mask->ne[0]};
    for (int64_t list = 0; list < n_lists; list++) {
        const uint16_t *last_row = values + ((list + 1) * mask->ne[1] - 1) * mask->ne[0];
        int64_t n = mask->ne[0];
        while (n_lists > 1 && n > MASK_STRIDE && last_row[n - 1] == MASKED && last_row[n - MASK_STRIDE] == MASKED)
            n -= MASK_STRIDE;
        lists.total += n;
        lists.longest = MAX(lists.longest, n);
        lists.shortest = MIN(lists.shortest, n);
    }
    return lists;
}

double attention_us(const struct ggml_tensor *op, Lists lists) {
    const struct ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *cell_lists = op->src[5];
    double width = k->ne[0] + v->ne[0];
    double stored = ggml_row_size(k->type, k->ne[0]) + ggml_row_size(v->type, v->ne[0]);
    // Only the kernel for one or two tokens, without cell lists, reads a quantized cache as it is.
    bool converts = (k->type != GGML_TYPE_F16 || v->type != GGML_TYPE_F16) && (cell_lists || q->ne[1] > 2);
    double converting = converts ? time_for(k->ne[1] * k->ne[2] * k->ne[3] * (stored + 2 * width), prices.memory) : 0;
    // Work is dealt to thread blocks before the padding is skipped.
    double cells = MAX(lists.total, lists.longest * q->ne[3] / LIST_SHARE);
    double scanning = prices.memory ? SCAN_US * (lists.longest - lists.shortest) / MASK_STRIDE : 0;
    double reading = time_for(cells * k->ne[2] * (converts ? 2 * width : stored), prices.memory);
    double arithmetic = time_for(2 * width * q->ne[2] * q->ne[1] * cells, prices.attention);
    return prices.op_us + converting + scanning + greater_of(reading, arithmetic);
}

static double matrix_us(const struct ggml_tensor *op) {
    const struct ggml_tensor *weights = op->src[0];
    double bytes = bytes_of(weights) + bytes_of(op->src[1]) + bytes_of(op);
    double operations = 2.0 * weights->ne[0] * ggml_nelements(op);
    return greater_of(time_for(bytes, prices.memory), time_for(operations, speed_for(weights)));
}

static double experts_us(const struct ggml_tensor *op) {
    const struct ggml_tensor *weights = op->src[0], *ids = op->src[2];
    int64_t n_tokens = ids->ne[1];
    double n_used = experts_used(weights->ne[2], ids->ne[0], n_tokens);
    double n_rows = MAX(ids->ne[0] * n_tokens, n_used * MIN(n_tokens, EXPERT_TILE));
    double bytes = n_used * weights->nb[2] + bytes_of(op->src[1]) + bytes_of(op);
    double operations = 2.0 * weights->ne[0] * weights->ne[1] * n_rows;
    double sorting = n_tokens > 1 ? EXPERT_KERNELS * prices.op_us : 0;
    return sorting + greater_of(time_for(bytes, prices.memory), time_for(operations, speed_for(weights)));
}

double host_experts_us(const struct ggml_tensor *op) {
    const struct ggml_tensor *weights = op->src[0], *ids = op->src[2];
    double bytes = (double)experts_used(weights->ne[2], ids->ne[0], ids->ne[1]) * weights->nb[2];
    double operations = 2.0 * weights->ne[0] * ggml_nelements(op);
    return greater_of(time_for(bytes, prices.host_memory), time_for(operations, prices.host_arithmetic));
}

static double bytes_moved(const struct ggml_tensor *op) {
    if (op->op == GGML_OP_GET_ROWS || op->op == GGML_OP_ADD_ID) return 2 * bytes_of(op);
    if (op->op == GGML_OP_SET_ROWS || op->op == GGML_OP_CPY) return 2 * bytes_of(op->src[0]);
    double bytes = bytes_of(op);
    for (int i = 0; i < GGML_MAX_SRC && op->src[i]; i++) bytes += bytes_of(op->src[i]);
    return bytes;
}

bool is_kernel(const struct ggml_tensor *op) { return !ggml_op_is_empty(op->op) && !ggml_is_empty(op); }

double kernel_us(const struct ggml_tensor *op) {
    if (op->op == GGML_OP_MUL_MAT) return prices.op_us + matrix_us(op);
    if (op->op == GGML_OP_MUL_MAT_ID) return prices.op_us + experts_us(op);
    double operations = 0;
    if (op->op == GGML_OP_GATED_DELTA_NET) operations = 6.0 * op->src[2]->ne[0] * ggml_nelements(op->src[2]);
    double arithmetic = time_for(SCALAR_SLOWNESS * operations, prices.attention);
    return prices.op_us + greater_of(time_for(bytes_moved(op), prices.memory), arithmetic);
}
