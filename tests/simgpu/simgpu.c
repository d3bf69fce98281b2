// A simulated GPU, as a ggml plug-in. Its memory is limited and is not the host's, its
// graphs end some time after their launch, and no result can be read before a synchronisation.
// prices.c says how long the work takes, and device.py lists the settings.
#define _GNU_SOURCE
#include "ggml-backend-impl.h"
#include "prices.h"
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_DEVICES 16
#define N_MASKS 16
#define N_GRAPHS 256
#define N_PINNED 64
#define OFFLOADED_TOKENS 32 // from so many on, CUDA uploads weights that lie on the host
#define SMALL_COPY (128 << 10)
#define MANY_COPIES 128
#define SLEEP_SLACK_US 100
#define NOISE (1 << 18)
#define POISON 0xFF // NaN as a float, and -1 as a token
#define COUNT(field, n) __atomic_fetch_add(&counts->field, (int64_t)(n), __ATOMIC_RELAXED)

typedef struct {
    void *target, *content; // no content where nothing is computed
    size_t size;
    enum ggml_type type;
    int n_experts, n_used, n_each, stride; // of a tensor of experts' ids
} Download;

typedef struct {
    struct ggml_backend_device device;
    struct ggml_backend_buffer_type buffer_type;
    char name[16];
    char pci_id[16];
    bool integrated;
    size_t total, used;
    double busy_until;
    struct { const void *data; Lists lists; } masks[N_MASKS]; // the latest uploads
    unsigned n_masks;
} Gpu;

typedef struct {
    ggml_backend_t cpu;
    Download *downloads;
    size_t n_downloads;
    struct { uint64_t uid; int n_runs; } graphs[N_GRAPHS]; // the latest ones
    unsigned n_graphs;
} Stream;

typedef struct {
    struct ggml_backend_event event;
    Stream *stream;
    double time;
} Event;

// What a buffer was last written by: a graph that nobody has waited for, or not.
typedef struct {
    void *memory;
    Stream *unfinished;
} Buffer;

static struct Counts {
    int64_t passes, busy_us, bytes_up, bytes_down;
} uncounted, *counts = &uncounted;

static Gpu gpus[MAX_DEVICES];
static size_t n_gpus, n_buffers;
static Buffer *buffers[1024];
static bool computes, lacks_kv_rows;
static ggml_backend_buffer_t pinned[N_PINNED];
static struct ggml_backend_buffer_type pinned_type;
static struct ggml_backend_device host;
static size_t hidden; // bytes that a device reports as free, and does not give
static const char *maker = "CUDA";
static float noise[2 * NOISE];
static struct ggml_backend_reg registry;

// Time

static void wait_until(double time) {
    double left = time - ggml_time_us();
    if (left > 2 * SLEEP_SLACK_US) usleep(left - SLEEP_SLACK_US);
    while (ggml_time_us() < time) {}
}

static void occupy(Gpu *gpu, double from, double us) { gpu->busy_until = MAX(gpu->busy_until, from) + us; }

static bool is_pinned(const void *data) {
    for (int i = 0; i < N_PINNED; i++)
        if (pinned[i] && (size_t)((char *)data - (char *)ggml_backend_buffer_get_base(pinned[i])) < pinned[i]->size) return true;
    return false;
}

static double copy_us(const void *host_data, size_t n) {
    return prices.copy_us + time_for(n, is_pinned(host_data) ? prices.link : prices.pageable);
}

// CUDA pins the host's side of a batch of copies for writing. If it cannot, it makes a call for each.
static double batch_us(const void *const *data, const size_t *sizes, size_t n) {
    uintptr_t first = UINTPTR_MAX, last = 0;
    double bytes = 0, n_small = 0;
    for (size_t i = 0; i < n; i++) {
        first = MIN(first, (uintptr_t)data[i] & -(uintptr_t)getpagesize());
        last = MAX(last, (uintptr_t)data[i] + sizes[i]);
        bytes += sizes[i];
        n_small += sizes[i] <= SMALL_COPY;
    }
    bool batches = n > 1 && (n >= MANY_COPIES || n_small < n);
    if (!batches || madvise((void *)first, last - first, MADV_POPULATE_WRITE))
        return n * prices.copy_us + time_for(bytes, prices.pageable);
    double n_calls = n_small >= MANY_COPIES ? n - n_small + 1 : n;
    return n_calls * prices.copy_us + time_for(bytes, prices.pinning) + time_for(bytes, prices.link);
}

// Made-up results

static Download download_of(const struct ggml_tensor *t, void *data, size_t n) {
    Download download = {data, NULL, n, t->type};
    if (t->type == GGML_TYPE_I32 && strstr(t->name, "ffn_moe_topk")) {
        download.n_experts = (t->view_src ? t->view_src : t->src[0])->ne[0];
        download.n_used = experts_used(download.n_experts, t->ne[0], t->ne[1]);
        download.n_each = t->ne[0];
        download.stride = t->nb[1] / 4;
    }
    return download;
}

// Where nothing is computed, logits are noise, token ids are a run of ordinary ones, and the experts
// in use are spread evenly.
static void make_up(Download d) {
    int32_t *ids = d.target;
    if (d.n_experts) {
        for (size_t i = 0; i < d.size / 4; i++)
            ids[i] = (i / d.stride * d.n_each + i % d.stride) % d.n_used * d.n_experts / d.n_used;
    } else if (d.type == GGML_TYPE_I32) {
        for (size_t i = 0, first = rand(); i < d.size / 4; i++) ids[i] = 300 + (first + i) % 30000;
    } else if (d.type == GGML_TYPE_F32) {
        for (size_t done = 0; done < d.size; done += 4 * NOISE)
            memcpy((char *)d.target + done, noise + rand() % NOISE, MIN(d.size - done, 4 * NOISE));
    } else {
        memset(d.target, 0, d.size);
    }
}

// Masks

static void note_mask(Gpu *gpu, const struct ggml_tensor *t, const void *data, size_t n) {
    if (t->type != GGML_TYPE_F16 || n != ggml_nbytes(t) || !strstr(t->name, "kq_mask")) return;
    unsigned at = gpu->n_masks++ % N_MASKS;
    gpu->masks[at].data = t->data;
    gpu->masks[at].lists = lists_in(t, data);
}

static Lists lists_of(Gpu *gpu, const struct ggml_tensor *attention) {
    const struct ggml_tensor *mask = attention->src[3];
    for (unsigned age = 1; mask && age <= N_MASKS; age++) {
        unsigned at = (gpu->n_masks - age) % N_MASKS;
        if (gpu->masks[at].data == mask->data) return gpu->masks[at].lists;
    }
    double n_cells = mask ? mask->ne[0] : attention->src[1]->ne[1];
    return (Lists){n_cells * attention->src[0]->ne[3], n_cells, n_cells};
}

// Buffers

static void *buffer_base(ggml_backend_buffer_t buffer) { return ((Buffer *)buffer->context)->memory; }
static bool is_ours(ggml_backend_buffer_t buffer) { return buffer && buffer->iface.get_base == buffer_base; }

static void buffer_free(ggml_backend_buffer_t buffer) {
    ((Gpu *)buffer->buft->context)->used -= buffer->size;
    munmap(buffer_base(buffer), buffer->size + 1);
    for (size_t i = 0; i < n_buffers; i++)
        if (buffers[i] == buffer->context) buffers[i] = buffers[--n_buffers];
    free(buffer->context);
}

static void buffer_fill(ggml_backend_buffer_t buffer, struct ggml_tensor *t, uint8_t value, size_t at, size_t n) {
    if (computes) memset((char *)t->data + at, value, n);
}

static void buffer_clear(ggml_backend_buffer_t buffer, uint8_t value) {
    if (computes) memset(buffer_base(buffer), value, buffer->size);
}

// CUDA makes these copies on another stream than the graphs', so they do not wait for their results.
static void buffer_set(ggml_backend_buffer_t buffer, struct ggml_tensor *t, const void *data, size_t at, size_t n) {
    double done = ggml_time_us() + copy_us(data, n);
    COUNT(bytes_up, n);
    note_mask(buffer->buft->context, t, data, n);
    if (computes) memcpy((char *)t->data + at, data, n);
    wait_until(done);
}

static void read_into(void *data, ggml_backend_buffer_t buffer, const struct ggml_tensor *t, size_t at, size_t n) {
    COUNT(bytes_down, n);
    if (((Buffer *)buffer->context)->unfinished) memset(data, POISON, n);
    else if (computes) memcpy(data, (char *)t->data + at, n);
    else if (buffer->usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE) make_up(download_of(t, data, n));
}

static void buffer_get(ggml_backend_buffer_t buffer, const struct ggml_tensor *t, void *data, size_t at, size_t n) {
    double done = ggml_time_us() + copy_us(data, n);
    read_into(data, buffer, t, at, n);
    wait_until(done);
}

static void buffer_set_many(ggml_backend_buffer_t buffer, struct ggml_tensor *const *tensors, const void *const *data,
                            const size_t *offsets, const size_t *sizes, size_t n) {
    double started = ggml_time_us(), us = batch_us(data, sizes, n);
    for (size_t i = 0; i < n; i++) {
        COUNT(bytes_up, sizes[i]);
        if (computes) memcpy((char *)tensors[i]->data + offsets[i], data[i], sizes[i]);
    }
    wait_until(started + us);
}

static void buffer_get_many(ggml_backend_buffer_t buffer, const struct ggml_tensor *const *tensors, void *const *data,
                            const size_t *offsets, const size_t *sizes, size_t n) {
    double started = ggml_time_us(), us = batch_us((const void *const *)data, sizes, n);
    for (size_t i = 0; i < n; i++) read_into(data[i], buffer, tensors[i], offsets[i], sizes[i]);
    wait_until(started + us);
}

static bool buffer_copy(ggml_backend_buffer_t buffer, const struct ggml_tensor *from, struct ggml_tensor *to) {
    if (!is_ours((from->view_src ? from->view_src : from)->buffer)) return false;
    if (computes) memcpy(to->data, from->data, ggml_nbytes(from));
    return true;
}

static const char *type_name(ggml_backend_buffer_type_t type) { return ((Gpu *)type->context)->name; }
static size_t type_alignment(ggml_backend_buffer_type_t type) { return 128; }

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t n) {
    Gpu *gpu = type->context;
    if (gpu->used + n + hidden > gpu->total || n_buffers == sizeof buffers / sizeof *buffers) return NULL;
    gpu->used += n;
    struct ggml_backend_buffer_i calls = {
        .free_buffer = buffer_free, .get_base = buffer_base, .memset_tensor = buffer_fill,
        .set_tensor = buffer_set, .get_tensor = buffer_get, .cpy_tensor = buffer_copy, .clear = buffer_clear,
        .set_tensor_n = buffer_set_many, .get_tensor_n = buffer_get_many};
    Buffer *buffer = buffers[n_buffers++] = calloc(1, sizeof *buffer);
    buffer->memory = mmap(0, n + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return ggml_backend_buffer_init(type, calls, buffer, n);
}

// Pinned memory is the host's own, but is copied at the link's full speed.

static const char *pinned_name(ggml_backend_buffer_type_t type) { return "Pinned_Host"; }

static void pinned_free(ggml_backend_buffer_t buffer) {
    for (int i = 0; i < N_PINNED; i++)
        if (pinned[i] == buffer) pinned[i] = NULL;
    munmap(buffer->context, buffer->size + 1);
}

static ggml_backend_buffer_t pinned_allocate(ggml_backend_buffer_type_t type, size_t n) {
    void *memory = mmap(0, n + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    madvise(memory, n, MADV_HUGEPAGE); // real pinned pages are all there from the start
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(memory, n);
    buffer->buft = type;
    buffer->iface.free_buffer = pinned_free;
    int place = 0;
    while (place < N_PINNED - 1 && pinned[place]) place++;
    return pinned[place] = buffer;
}

// Streams

static const char *stream_name(ggml_backend_t backend) { return ((Gpu *)backend->device->context)->name; }

static void finish(Stream *stream) {
    for (Download *d = stream->downloads; d < stream->downloads + stream->n_downloads; d++) {
        d->content ? (void)memcpy(d->target, d->content, d->size) : make_up(*d);
        free(d->content);
    }
    stream->n_downloads = 0;
    for (size_t i = 0; i < n_buffers; i++)
        if (buffers[i]->unfinished == stream) buffers[i]->unfinished = NULL;
}

// The copying comes before the wait, as a real device does it within its own time.
static void stream_wait(ggml_backend_t backend) {
    finish(backend->context);
    wait_until(((Gpu *)backend->device->context)->busy_until);
}

static void stream_free(ggml_backend_t backend) {
    Stream *stream = backend->context;
    ggml_backend_free(stream->cpu);
    free(stream->downloads);
    free(stream);
    free(backend);
}

static void stream_set(ggml_backend_t backend, struct ggml_tensor *t, const void *data, size_t at, size_t n) {
    Gpu *gpu = backend->device->context;
    COUNT(bytes_up, n);
    occupy(gpu, ggml_time_us(), copy_us(data, n));
    if (computes) memcpy((char *)t->data + at, data, n);
}

static void stream_get(ggml_backend_t backend, const struct ggml_tensor *t, void *data, size_t at, size_t n) {
    Stream *stream = backend->context;
    COUNT(bytes_down, n);
    occupy(backend->device->context, ggml_time_us(), copy_us(data, n));
    Download download = download_of(t, data, n);
    if (computes) {
        download.content = memcpy(malloc(n), (char *)t->data + at, n);
        memset(data, POISON, n);
    }
    stream->downloads = realloc(stream->downloads, ++stream->n_downloads * sizeof(Download));
    stream->downloads[stream->n_downloads - 1] = download;
}

// From one card to the next, which waits for it.
static bool stream_copy(ggml_backend_t source, ggml_backend_t target, const struct ggml_tensor *from, struct ggml_tensor *to) {
    if (source->iface.get_name != stream_name || !buffer_copy(to->buffer, from, to)) return false;
    Gpu *sender = source->device->context;
    occupy(sender, ggml_time_us(), prices.copy_us + time_for(ggml_nbytes(from), prices.link));
    occupy(target->device->context, sender->busy_until, 0);
    return true;
}

// How often this graph has been launched before.
static int count_run(Stream *stream, uint64_t uid) {
    for (unsigned age = 1; uid && age <= N_GRAPHS; age++) {
        unsigned at = (stream->n_graphs - age) % N_GRAPHS;
        if (stream->graphs[at].uid == uid) return stream->graphs[at].n_runs++;
    }
    unsigned at = stream->n_graphs++ % N_GRAPHS;
    stream->graphs[at].uid = uid;
    stream->graphs[at].n_runs = 1;
    return 0;
}

// The host launches a new graph's kernels one by one, while the card runs them. The second time it
// captures them before the card can start. After that, a launch takes it no time.
static void charge(Stream *stream, Gpu *gpu, struct ggml_cgraph *graph) {
    double started = ggml_time_us(), us = 0, launching = 0;
    bool is_pass = false;
    for (int i = 0; i < graph->n_nodes; i++) {
        const struct ggml_tensor *op = graph->nodes[i];
        if (!is_kernel(op)) continue;
        us += op->op == GGML_OP_FLASH_ATTN_EXT ? attention_us(op, lists_of(gpu, op)) : kernel_us(op);
        launching += prices.launch_us;
        is_pass |= op->op == GGML_OP_MUL_MAT;
    }
    us += is_pass ? prices.graph_us : 0;
    COUNT(passes, is_pass);
    COUNT(busy_us, us);
    int n_runs = count_run(stream, graph->uid);
    double launched = n_runs < 2 ? started + launching : started;
    occupy(gpu, n_runs == 1 ? launched : started, us);
    occupy(gpu, launched, 0);
    wait_until(launched);
}

static enum ggml_status stream_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    Stream *stream = backend->context;
    charge(stream, backend->device->context, graph);
    if (!computes) return GGML_STATUS_SUCCESS;
    for (int i = 0; i < graph->n_nodes; i++)
        if (is_ours(graph->nodes[i]->buffer)) ((Buffer *)graph->nodes[i]->buffer->context)->unfinished = stream;
    return ggml_backend_graph_compute(stream->cpu, graph);
}

// Events, without which llama.cpp runs no pipeline over several cards

static ggml_backend_event_t event_new(ggml_backend_dev_t device) {
    Event *event = calloc(1, sizeof *event);
    event->event = (struct ggml_backend_event){device, event};
    return &event->event;
}

static void event_free(ggml_backend_dev_t device, ggml_backend_event_t event) { free(event->context); }

static void event_record(ggml_backend_t backend, ggml_backend_event_t recorded) {
    Event *event = recorded->context;
    event->stream = backend->context;
    event->time = ((Gpu *)backend->device->context)->busy_until;
}

static void event_wait_on_card(ggml_backend_t backend, ggml_backend_event_t event) {
    occupy(backend->device->context, ((Event *)event->context)->time, 0);
}

static void event_wait_on_host(ggml_backend_dev_t device, ggml_backend_event_t awaited) {
    Event *event = awaited->context;
    if (event->stream) finish(event->stream);
    wait_until(event->time);
}

// Devices

static const char *device_name(ggml_backend_dev_t device) { return ((Gpu *)device->context)->name; }
static const char *device_description(ggml_backend_dev_t device) { return "simulated GPU"; }
static ggml_backend_buffer_type_t device_buffers(ggml_backend_dev_t device) { return &((Gpu *)device->context)->buffer_type; }
static bool device_reads(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) { return type == device_buffers(device); }

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t device) {
    return ((Gpu *)device->context)->integrated ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU;
}

static bool device_runs(ggml_backend_dev_t device, const struct ggml_tensor *op) {
    return !(lacks_kv_rows && op->op == GGML_OP_FLASH_ATTN_EXT && op->src[5]);
}

static bool device_offloads(ggml_backend_dev_t device, const struct ggml_tensor *op) {
    if (op->op == GGML_OP_GET_ROWS) return false;
    if (op->op == GGML_OP_MUL_MAT) return op->ne[1] >= OFFLOADED_TOKENS;
    if (op->op == GGML_OP_MUL_MAT_ID || op->op == GGML_OP_ROPE) return op->ne[2] >= OFFLOADED_TOKENS;
    return ggml_nrows(op) >= OFFLOADED_TOKENS;
}

static ggml_backend_buffer_type_t device_pinned_buffers(ggml_backend_dev_t device) { return &pinned_type; }

static void device_memory(ggml_backend_dev_t device, size_t *free, size_t *total) {
    Gpu *gpu = device->context;
    *total = gpu->total;
    *free = gpu->total - gpu->used;
}

static void device_properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *properties) {
    properties->name = device_name(device);
    properties->description = device_description(device);
    properties->type = device_type(device);
    properties->device_id = ((Gpu *)device->context)->pci_id;
    properties->caps.mmap_support = properties->caps.host_buffer = true;
    properties->caps.async = properties->caps.events = true;
    device_memory(device, &properties->memory_free, &properties->memory_total);
}

static ggml_backend_t device_open(ggml_backend_dev_t device, const char *parameters) {
    static ggml_guid guid = {'s', 'i', 'm'};
    Stream *stream = calloc(1, sizeof *stream);
    stream->cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ggml_backend_set_n_threads_t set_threads =
        ggml_backend_reg_get_proc_address(stream->cpu->device->reg, "ggml_backend_set_n_threads");
    set_threads(stream->cpu, 1);
    struct ggml_backend_i calls = {
        .get_name = stream_name, .free = stream_free, .set_tensor_async = stream_set, .get_tensor_async = stream_get,
        .cpy_tensor_async = stream_copy, .synchronize = stream_wait, .graph_compute = stream_compute,
        .event_record = event_record, .event_wait = event_wait_on_card};
    ggml_backend_t backend = calloc(1, sizeof *backend);
    *backend = (struct ggml_backend){&guid, calls, device, stream};
    return backend;
}

// The host. Where nothing is computed, it takes the experts that would be the CPU's, at a desktop's speed.

static const char *host_name(ggml_backend_dev_t _) { return "SimulatedHost"; }
static const char *host_stream_name(ggml_backend_t _) { return "SimulatedHost"; }
static enum ggml_backend_dev_type host_type(ggml_backend_dev_t _) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; }
static void host_memory(ggml_backend_dev_t _, size_t *free, size_t *total) { *free = *total = 0; }
static ggml_backend_buffer_type_t host_buffers(ggml_backend_dev_t _) { return ggml_backend_cpu_buffer_type(); }
static bool host_reads(ggml_backend_dev_t _, ggml_backend_buffer_type_t type) { return ggml_backend_buft_is_host(type); }
static void host_close(ggml_backend_t backend) { free(backend); }

static bool host_runs(ggml_backend_dev_t device, const struct ggml_tensor *op) {
    return op->op == GGML_OP_MUL_MAT_ID && !device_offloads(device, op);
}

static void host_properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *properties) {
    properties->name = properties->description = host_name(device);
    properties->type = host_type(device);
    properties->caps.mmap_support = true;
}

static enum ggml_status host_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    double done = ggml_time_us();
    for (int i = 0; i < graph->n_nodes; i++)
        if (graph->nodes[i]->op == GGML_OP_MUL_MAT_ID) done += host_experts_us(graph->nodes[i]);
    wait_until(done);
    return GGML_STATUS_SUCCESS;
}

static ggml_backend_t host_open(ggml_backend_dev_t device, const char *parameters) {
    static ggml_guid guid = {'h', 'o', 's', 't'};
    struct ggml_backend_i calls = {.get_name = host_stream_name, .free = host_close, .graph_compute = host_compute};
    ggml_backend_t backend = calloc(1, sizeof *backend);
    *backend = (struct ggml_backend){&guid, calls, device, NULL};
    return backend;
}

static void add_host(void) {
    struct ggml_backend_device_i calls = {
        .get_name = host_name, .get_description = host_name, .get_memory = host_memory, .get_type = host_type,
        .get_props = host_properties, .init_backend = host_open, .get_buffer_type = host_buffers,
        .supports_op = host_runs, .supports_buft = host_reads};
    host = (struct ggml_backend_device){calls, &registry, NULL};
    struct ggml_backend_buffer_type_i plain = ggml_backend_cpu_buffer_type()->iface;
    pinned_type = (struct ggml_backend_buffer_type){
        {.get_name = pinned_name, .alloc_buffer = pinned_allocate, .get_alignment = plain.get_alignment, .is_host = plain.is_host},
        &gpus[0].device, NULL};
}

// The registry

static const char *registry_name(ggml_backend_reg_t _) { return maker; }
static size_t registry_count(ggml_backend_reg_t _) { return n_gpus && !computes ? n_gpus + 1 : n_gpus; }
static ggml_backend_dev_t registry_device(ggml_backend_reg_t _, size_t i) { return i < n_gpus ? &gpus[i].device : &host; }
static double setting(const char *name) { return getenv(name) ? atof(getenv(name)) : 0; }

static int read_list(const char *text, long *numbers) {
    int n = 0;
    for (char *end; text && *text && n < MAX_DEVICES; text = end + (*end == ','), n++) {
        numbers[n] = strtol(text, &end, 10);
        if (end == text) break;
    }
    return n;
}

static void share_counts(const char *path) {
    int file = open(path, O_RDWR);
    GGML_ASSERT(file >= 0 && ftruncate(file, sizeof *counts) == 0);
    counts = mmap(0, sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
}

// As each maker's library reads it. No list shows all.
static const char *visible_list(void) {
    const char *cuda = getenv("CUDA_VISIBLE_DEVICES"), *hip = getenv("HIP_VISIBLE_DEVICES");
    if (!strcmp(maker, "Vulkan")) return getenv("GGML_VK_VISIBLE_DEVICES");
    if (!strcmp(maker, "ROCm")) return hip && *hip ? hip : cuda && *cuda ? cuda : NULL;
    return cuda;
}

static void add_gpu(long number, long mib) {
    Gpu *gpu = &gpus[n_gpus];
    gpu->integrated = number < setting("SIM_INTEGRATED");
    sprintf(gpu->pci_id, "0000:%02x:00.0", (unsigned char)(0xe0 + number));
    gpu->total = (size_t)mib << 20;
    sprintf(gpu->name, "%s%zu", maker, n_gpus++);
    struct ggml_backend_device_i calls = {
        .get_name = device_name, .get_description = device_description, .get_memory = device_memory,
        .get_type = device_type, .get_props = device_properties, .init_backend = device_open,
        .get_buffer_type = device_buffers, .supports_op = device_runs, .supports_buft = device_reads,
        .get_host_buffer_type = device_pinned_buffers, .offload_op = device_offloads,
        .event_new = event_new, .event_free = event_free, .event_synchronize = event_wait_on_host};
    gpu->device = (struct ggml_backend_device){calls, &registry, gpu};
    gpu->buffer_type = (struct ggml_backend_buffer_type){
        {.get_name = type_name, .alloc_buffer = allocate, .get_alignment = type_alignment}, &gpu->device, gpu};
}

ggml_backend_reg_t ggml_backend_init(void) {
    if (registry.api_version) return &registry;
    long mib[MAX_DEVICES], visible[MAX_DEVICES];
    int n_installed = read_list(getenv("SIM_MIB"), mib), n_visible = n_installed;
    for (int i = 0; i < n_installed; i++) visible[i] = i;
    if (getenv("SIM_BACKEND")) maker = strdup(getenv("SIM_BACKEND"));
    if (visible_list()) n_visible = read_list(visible_list(), visible);
    hidden = (size_t)setting("SIM_HIDDEN_MIB") << 20;
    if (getenv("SIM_COUNTS")) share_counts(getenv("SIM_COUNTS"));
    computes = setting("SIM_COMPUTE");
    lacks_kv_rows = setting("SIM_NO_KV_ROWS");
    prices = (Prices){
        .graph_us = setting("SIM_GRAPH_US"), .op_us = setting("SIM_OP_US"),
        .launch_us = setting("SIM_LAUNCH_US"), .copy_us = setting("SIM_COPY_US"),
        .memory = 1e3 * setting("SIM_MEMORY_GB_S"), .quantized = 1e6 * setting("SIM_QUANTIZED_TFLOPS"),
        .half = 1e6 * setting("SIM_HALF_TFLOPS"), .attention = 1e6 * setting("SIM_ATTENTION_TFLOPS"),
        .link = 1e3 * setting("SIM_LINK_GB_S"), .pageable = 1e3 * setting("SIM_PAGEABLE_GB_S"),
        .pinning = 1e3 * setting("SIM_PINNING_GB_S"), .host_memory = 1e3 * setting("SIM_HOST_GB_S"),
        .host_arithmetic = 1e6 * setting("SIM_HOST_TFLOPS")};
    add_host();
    for (size_t i = 0; i < 2 * NOISE && !computes; i++)
        noise[i] = 8 * (drand48() + drand48() + drand48() + drand48() - 2);
    registry = (struct ggml_backend_reg){GGML_BACKEND_API_VERSION, {registry_name, registry_count, registry_device}, NULL};
    for (int i = 0; i < n_visible && visible[i] >= 0 && visible[i] < n_installed; i++) add_gpu(visible[i], mib[visible[i]]);
    return &registry;
}
