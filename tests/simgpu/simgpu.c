// A simulated GPU, as a ggml plug-in. Its memory is limited and is not the host's, its
// graphs end some time after their launch, and no result can be read before a synchronisation.
// device.py lists the settings.
#define _GNU_SOURCE
#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_DEVICES 16
#define NOISE (1 << 18)
#define POISON 0xFF // NaN as a float, and -1 as a token
#define COUNT(field, n) __atomic_fetch_add(&counts->field, (int64_t)(n), __ATOMIC_RELAXED)

typedef struct {
    void *target, *content; // no content where nothing is computed
    size_t size;
    enum ggml_type type;
} Download;

typedef struct {
    struct ggml_backend_device device;
    struct ggml_backend_buffer_type buffer_type;
    char name[16];
    char pci_id[16];
    bool integrated;
    size_t total, used;
    int64_t busy_until;
} Gpu;

typedef struct {
    ggml_backend_t cpu;
    Download *downloads;
    size_t n_downloads;
} Stream;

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
static double step_us, token_us, bytes_per_us;
static size_t hidden; // bytes that a device reports as free, and does not give
static const char *maker = "CUDA";
static float noise[2 * NOISE];
static struct ggml_backend_reg registry;

static void occupy(Gpu *gpu, double us) {
    gpu->busy_until = MAX(gpu->busy_until, ggml_time_us()) + (int64_t)us;
    COUNT(busy_us, us);
}

static void transfer(Gpu *gpu, size_t n) { occupy(gpu, bytes_per_us ? n / bytes_per_us : 0); }

static void wait_for(Gpu *gpu) {
    int64_t left = gpu->busy_until - ggml_time_us();
    if (left > 0) usleep(left);
}

// Where nothing is computed, logits are noise and token ids are a run of ordinary ones.
static void make_up(void *data, size_t n, enum ggml_type type) {
    if (type == GGML_TYPE_I32) {
        for (size_t i = 0, first = rand(); i < n / 4; i++) ((int32_t *)data)[i] = 300 + (first + i) % 30000;
    } else if (type == GGML_TYPE_F32) {
        for (size_t done = 0; done < n; done += 4 * NOISE)
            memcpy((char *)data + done, noise + rand() % NOISE, MIN(n - done, 4 * NOISE));
    } else {
        memset(data, 0, n);
    }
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

static void buffer_set(ggml_backend_buffer_t buffer, struct ggml_tensor *t, const void *data, size_t at, size_t n) {
    COUNT(bytes_up, n);
    transfer(buffer->buft->context, n);
    if (computes) memcpy((char *)t->data + at, data, n);
}

// CUDA makes this copy on another stream than the graphs', so it does not wait for their results.
static void buffer_get(ggml_backend_buffer_t buffer, const struct ggml_tensor *t, void *data, size_t at, size_t n) {
    COUNT(bytes_down, n);
    transfer(buffer->buft->context, n);
    if (((Buffer *)buffer->context)->unfinished) memset(data, POISON, n);
    else if (computes) memcpy(data, (char *)t->data + at, n);
    else make_up(data, n, t->type);
    wait_for(buffer->buft->context);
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
        .set_tensor = buffer_set, .get_tensor = buffer_get, .cpy_tensor = buffer_copy, .clear = buffer_clear};
    Buffer *buffer = buffers[n_buffers++] = calloc(1, sizeof *buffer);
    buffer->memory = mmap(0, n + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return ggml_backend_buffer_init(type, calls, buffer, n);
}

// Streams

static const char *stream_name(ggml_backend_t backend) { return ((Gpu *)backend->device->context)->name; }

// The copying comes before the wait, as a real device does it within its own time.
static void stream_wait(ggml_backend_t backend) {
    Stream *stream = backend->context;
    for (Download *d = stream->downloads; d < stream->downloads + stream->n_downloads; d++) {
        d->content ? (void)memcpy(d->target, d->content, d->size) : make_up(d->target, d->size, d->type);
        free(d->content);
    }
    stream->n_downloads = 0;
    for (size_t i = 0; i < n_buffers; i++)
        if (buffers[i]->unfinished == stream) buffers[i]->unfinished = NULL;
    wait_for(backend->device->context);
}

static void stream_free(ggml_backend_t backend) {
    Stream *stream = backend->context;
    ggml_backend_free(stream->cpu);
    free(stream->downloads);
    free(stream);
    free(backend);
}

static void stream_get(ggml_backend_t backend, const struct ggml_tensor *t, void *data, size_t at, size_t n) {
    Stream *stream = backend->context;
    COUNT(bytes_down, n);
    transfer(backend->device->context, n);
    void *content = computes ? memcpy(malloc(n), (char *)t->data + at, n) : NULL;
    if (computes) memset(data, POISON, n);
    stream->downloads = realloc(stream->downloads, ++stream->n_downloads * sizeof(Download));
    stream->downloads[stream->n_downloads - 1] = (Download){data, content, n, t->type};
}

static enum ggml_status stream_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    Stream *stream = backend->context;
    for (int i = 0; i < graph->n_nodes; i++) {
        if (graph->nodes[i]->op != GGML_OP_MUL_MAT) continue;
        COUNT(passes, 1);
        occupy(backend->device->context, step_us + token_us * ggml_nrows(graph->nodes[i]));
        break;
    }
    if (!computes) return GGML_STATUS_SUCCESS;
    for (int i = 0; i < graph->n_nodes; i++)
        if (is_ours(graph->nodes[i]->buffer)) ((Buffer *)graph->nodes[i]->buffer->context)->unfinished = stream;
    return ggml_backend_graph_compute(stream->cpu, graph);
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
    properties->caps.mmap_support = true;
    device_memory(device, &properties->memory_free, &properties->memory_total);
}

static ggml_backend_t device_open(ggml_backend_dev_t device, const char *parameters) {
    static ggml_guid guid = {'s', 'i', 'm'};
    Stream *stream = calloc(1, sizeof *stream);
    stream->cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ggml_backend_set_n_threads_t set_threads =
        ggml_backend_reg_get_proc_address(stream->cpu->device->reg, "ggml_backend_set_n_threads");
    set_threads(stream->cpu, 1);
    struct ggml_backend_i calls = {.get_name = stream_name, .free = stream_free, .get_tensor_async = stream_get,
                                   .synchronize = stream_wait, .graph_compute = stream_compute};
    ggml_backend_t backend = calloc(1, sizeof *backend);
    *backend = (struct ggml_backend){&guid, calls, device, stream};
    return backend;
}

// The registry

static const char *registry_name(ggml_backend_reg_t _) { return maker; }
static size_t registry_count(ggml_backend_reg_t _) { return n_gpus; }
static ggml_backend_dev_t registry_device(ggml_backend_reg_t _, size_t i) { return &gpus[i].device; }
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
        .get_buffer_type = device_buffers, .supports_op = device_runs, .supports_buft = device_reads};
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
    step_us = setting("SIM_STEP_US");
    token_us = setting("SIM_TOKEN_US");
    bytes_per_us = setting("SIM_GB_S") * 1000;
    for (size_t i = 0; i < 2 * NOISE && !computes; i++)
        noise[i] = 8 * (drand48() + drand48() + drand48() + drand48() - 2);
    registry = (struct ggml_backend_reg){GGML_BACKEND_API_VERSION, {registry_name, registry_count, registry_device}, NULL};
    for (int i = 0; i < n_visible && visible[i] >= 0 && visible[i] < n_installed; i++) add_gpu(visible[i], mib[visible[i]]);
    return &registry;
}
