// A hotbay backend with one device, which keeps its buffers in the host's memory and adds arrays
// of f32. hotbay.h has the contract of every function here.
//
//     make
//     hotbay check libacme.so
//     hotbay install libacme.so

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "hotbay.h"

// What the device can do. `hotbay check` tests each claim.
#define CAPABILITIES HOTBAY_JSON({"kinds": ["acme"], "data_types": ["f32"], "ops": ["add"]})

// The host reads this from the file without running any of its code.
HOTBAY_MANIFEST("{" HOTBAY_JSON(
    "abi": 1,
    "id": "acme",
    "version": "0.1.0",
    "name": "acme",
    "description": "Adds arrays of f32",
    "config_schema": {
        "type": "object",
        "additionalProperties": false,
        "properties": {
            "max_buffer_bytes": {
                "description": "The size of the largest buffer",
                "type": "integer",
                "minimum": 1,
                "maximum": 1099511627776,
                "default": 4294967296
            }
        }
    },
    "capabilities":) CAPABILITIES "}");

// What releases a buffer's bytes. Windows has two C runtimes, and neither frees the other's memory.
#if defined(_UCRT)
#define DEALLOCATOR "ucrtbase!free"
#elif defined(_WIN32)
#define DEALLOCATOR "msvcrt!free"
#else
#define DEALLOCATOR "free"
#endif

// One file may hold several instances, so all state lives here and none in statics.
typedef struct {
    uint64_t max_buffer_bytes;
    atomic_ullong buffers; // Calls overlap, so what they change is atomic.
} Backend;

// A buffer's handle is the address of one of these.
typedef struct {
    uint8_t *bytes;
    uint64_t size;
    int owned; // 0 while another generation is the one to free `bytes`.
} Buffer;

static Buffer *buffer_of(HotbayBuffer handle) { return (Buffer *)(uintptr_t)handle; }

// The host has checked that every range lies inside its buffer.
static void *at(HotbayBufferRef place) { return buffer_of(place.buffer)->bytes + place.offset; }

static HotbayStatus unsupported(HotbayErrorSink error, const char *message) {
    return hotbay_fail(error, HOTBAY_STATUS_UNSUPPORTED, "", message, "");
}

static HotbayStatus out_of_memory(HotbayErrorSink error) {
    return hotbay_fail(error, HOTBAY_STATUS_OUT_OF_MEMORY, "", "there is too little memory",
                       "allocate less, or raise max_buffer_bytes");
}

// ---- Lifecycle ----

static HotbayStatus create(HotbayHost host, HotbayInstance *out, HotbayErrorSink error) {
    Backend *backend = calloc(1, sizeof *backend);
    if (!backend) return out_of_memory(error);
    *out = backend;
    return HOTBAY_STATUS_OK;
}

// The place to report a missing driver.
static HotbayStatus validate(HotbayInstance instance, HotbayBytes config, HotbayJsonSink findings,
                             HotbayErrorSink error) {
    return HOTBAY_STATUS_OK;
}

// The config matches the schema and has its defaults, so its only digits are those of the one
// setting. With more settings, use a JSON library.
static HotbayStatus initialize(HotbayInstance instance, HotbayBytes config, HotbayCancel cancel,
                               HotbayErrorSink error) {
    Backend *backend = instance;
    for (uint64_t i = 0; i < config.len && config.ptr[i] != '.'; i++) {
        if (config.ptr[i] < '0' || config.ptr[i] > '9') continue;
        backend->max_buffer_bytes = backend->max_buffer_bytes * 10 + (config.ptr[i] - '0');
    }
    return HOTBAY_STATUS_OK;
}

static HotbayStatus start(HotbayInstance instance, HotbayCancel cancel, HotbayErrorSink error) {
    return HOTBAY_STATUS_OK;
}

static HotbayStatus stop(HotbayInstance instance, HotbayCancel cancel, HotbayErrorSink error) {
    return HOTBAY_STATUS_OK;
}

static HotbayStatus reconfigure(HotbayInstance instance, HotbayBytes config,
                                HotbayErrorSink error) {
    return unsupported(error, "a new config takes a swap");
}

// Writing nothing means "healthy".
static HotbayStatus health(HotbayInstance instance, HotbayDevice device, HotbayJsonSink report,
                           HotbayErrorSink error) {
    return HOTBAY_STATUS_OK;
}

static HotbayStatus metrics(HotbayInstance instance, HotbayJsonSink sink, HotbayErrorSink error) {
    Backend *backend = instance;
    char json[64];
    snprintf(json, sizeof json, "{\"buffers\": %llu}", atomic_load(&backend->buffers));
    sink.write(sink.context, hotbay_text(json));
    return HOTBAY_STATUS_OK;
}

static HotbayStatus destroy(HotbayInstance instance, HotbayErrorSink error) {
    free(instance);
    return HOTBAY_STATUS_OK;
}

// True for as long as this file leaves no thread, callback or thread-local destructor behind.
static HotbayStatus can_unload(HotbayErrorSink error) { return HOTBAY_STATUS_OK; }

// ---- The device and its memory ----

// A swap matches devices by `stable_id`, so keep it the same in every build.
static HotbayStatus list(HotbayInstance instance, HotbayJsonSink sink, HotbayErrorSink error) {
    sink.write(sink.context, hotbay_text("[{" HOTBAY_JSON(
        "handle": 1,
        "ordinal": 0,
        "stable_id": "acme-0",
        "name": "acme device",
        "kind": "other",
        "capabilities":) CAPABILITIES "}]"));
    return HOTBAY_STATUS_OK;
}

static HotbayStatus free_memory(HotbayInstance instance, HotbayDevice device, uint64_t *out,
                                HotbayErrorSink error) {
    return unsupported(error, "this backend does not report free memory");
}

static HotbayStatus new_handle(Backend *backend, Buffer contents, HotbayBuffer *out,
                               HotbayErrorSink error) {
    Buffer *buffer = malloc(sizeof *buffer);
    if (!buffer) {
        if (contents.owned) free(contents.bytes);
        return out_of_memory(error);
    }
    *buffer = contents;
    backend->buffers++;
    *out = (uintptr_t)buffer;
    return HOTBAY_STATUS_OK;
}

static HotbayStatus alloc(HotbayInstance instance, HotbayDevice device, uint64_t size,
                          HotbayMemoryKind kind, uint64_t flags, HotbayBuffer *out,
                          HotbayErrorSink error) {
    Backend *backend = instance;
    if (kind != HOTBAY_MEMORY_DEVICE) return unsupported(error, "there is only device memory");
    if (flags & ~(uint64_t)HOTBAY_ALLOC_ZEROED) return unsupported(error, "a flag is unknown");
    if (size > backend->max_buffer_bytes) return out_of_memory(error);
    uint8_t *bytes = calloc(1, size);
    if (!bytes) return out_of_memory(error);
    return new_handle(backend, (Buffer){bytes, size, .owned = 1}, out, error);
}

static HotbayStatus release(HotbayInstance instance, HotbayBuffer handle, HotbayErrorSink error) {
    Backend *backend = instance;
    Buffer *buffer = buffer_of(handle);
    if (buffer->owned) free(buffer->bytes);
    free(buffer);
    backend->buffers--;
    return HOTBAY_STATUS_OK;
}

static HotbayStatus host_address(HotbayInstance instance, HotbayBuffer buffer, uint64_t *out,
                                 HotbayErrorSink error) {
    return unsupported(error, "there is no pinned or unified memory");
}

static HotbayStatus upload(HotbayInstance instance, HotbayStream stream, HotbayBytes from,
                           HotbayBufferRef to, HotbayErrorSink error) {
    if (from.len) memcpy(at(to), from.ptr, from.len);
    return HOTBAY_STATUS_OK;
}

static HotbayStatus download(HotbayInstance instance, HotbayStream stream, HotbayBufferRef from,
                             uint8_t *to, uint64_t size, HotbayErrorSink error) {
    memcpy(to, at(from), size);
    return HOTBAY_STATUS_OK;
}

static HotbayStatus copy(HotbayInstance instance, HotbayStream stream, HotbayBufferRef from,
                         HotbayBufferRef to, uint64_t size, HotbayErrorSink error) {
    memcpy(at(to), at(from), size);
    return HOTBAY_STATUS_OK;
}

static HotbayStatus fill(HotbayInstance instance, HotbayStream stream, HotbayBufferRef to,
                         HotbayBytes pattern, uint64_t count, HotbayErrorSink error) {
    uint8_t *bytes = at(to);
    for (uint64_t i = 0; i < count; i++) memcpy(bytes + i * pattern.len, pattern.ptr, pattern.len);
    return HOTBAY_STATUS_OK;
}

// ---- Streams and events ----
// Every call here finishes its work before it returns. So a stream is always idle, an event has
// always happened, and neither needs any state. A real device would queue the work instead.

static HotbayStatus stream_create(HotbayInstance instance, HotbayDevice device, HotbayStream *out,
                                  HotbayErrorSink error) {
    *out = 1;
    return HOTBAY_STATUS_OK;
}

static HotbayStatus event_record(HotbayInstance instance, HotbayStream stream, HotbayEvent *out,
                                 HotbayErrorSink error) {
    *out = 1;
    return HOTBAY_STATUS_OK;
}

static HotbayStatus wait_for(HotbayInstance instance, uint64_t stream_or_event, uint64_t timeout_ns,
                             HotbayErrorSink error) {
    return HOTBAY_STATUS_OK;
}

static HotbayStatus stream_wait_event(HotbayInstance instance, HotbayStream stream,
                                      HotbayEvent event, HotbayErrorSink error) {
    return HOTBAY_STATUS_OK;
}

static HotbayStatus event_elapsed(HotbayInstance instance, HotbayEvent from, HotbayEvent to,
                                  int64_t *out, HotbayErrorSink error) {
    return unsupported(error, "this backend does not time events");
}

static HotbayStatus forget(HotbayInstance instance, uint64_t stream_or_event,
                           HotbayErrorSink error) {
    return HOTBAY_STATUS_OK;
}

// ---- Built-in operations ----

static int can_run(HotbayOpCode op, const void *descriptor, uint64_t size) {
    const HotbayBinaryDescriptor *add = descriptor;
    if (op != HOTBAY_OP_ADD || size != sizeof *add) return 0;
    return add->flags == 0 && add->data_type == HOTBAY_TYPE_F32;
}

static HotbayStatus supports(HotbayInstance instance, HotbayDevice device, HotbayOpCode op,
                             const void *descriptor, uint64_t size) {
    return can_run(op, descriptor, size) ? HOTBAY_STATUS_OK : HOTBAY_STATUS_UNSUPPORTED;
}

static HotbayStatus run(HotbayInstance instance, HotbayStream stream, HotbayOpCode op,
                        const void *descriptor, uint64_t size, HotbayErrorSink error) {
    if (!can_run(op, descriptor, size)) return unsupported(error, "this device only adds f32");
    const HotbayBinaryDescriptor *add = descriptor;
    const float *a = at(add->a), *b = at(add->b);
    float *out = at(add->out);
    for (uint64_t i = 0; i < add->len; i++) out[i] = a[i] + b[i];
    return HOTBAY_STATUS_OK;
}

// ---- Handover: a swap keeps buffers where they are ----

static HotbayStatus describe(HotbayInstance instance, HotbayBuffer handle, HotbayAllocation *out,
                             HotbayErrorSink error) {
    Buffer *buffer = buffer_of(handle);
    *out = (HotbayAllocation){
        .deallocator = hotbay_text(DEALLOCATOR),
        .address = (uintptr_t)buffer->bytes,
        .size = buffer->size,
        .kind = HOTBAY_MEMORY_DEVICE,
    };
    return HOTBAY_STATUS_OK;
}

// What is declined here, the host copies.
static HotbayStatus adopt(HotbayInstance instance, HotbayDevice device,
                          const HotbayAllocation *from, HotbayBuffer *out, HotbayErrorSink error) {
    if (!hotbay_is(from->deallocator, DEALLOCATOR) || from->kind != HOTBAY_MEMORY_DEVICE)
        return unsupported(error, "that memory is not from malloc");
    Buffer borrowed = {(uint8_t *)(uintptr_t)from->address, from->size, .owned = 0};
    return new_handle(instance, borrowed, out, error);
}

static void commit(HotbayInstance instance, const HotbayBuffer *buffers, uint64_t count,
                   uint32_t owned) {
    for (uint64_t i = 0; i < count; i++) buffer_of(buffers[i])->owned = owned;
}

// ---- The entry point ----

static const HotbayLifecycleTable lifecycle_table = {
    .create = create, .validate = validate, .initialize = initialize, .start = start, .stop = stop,
    .reconfigure = reconfigure, .health = health, .metrics = metrics, .destroy = destroy,
    .can_unload = can_unload,
};
static const HotbayDeviceTable device_table = {
    .list = list, .free_memory = free_memory, .alloc = alloc, .free = release,
    .host_address = host_address, .upload = upload, .download = download, .copy = copy,
    .fill = fill, .stream_create = stream_create, .stream_destroy = forget, .stream_wait = wait_for,
    .stream_wait_event = stream_wait_event, .event_record = event_record, .event_wait = wait_for,
    .event_elapsed = event_elapsed, .event_destroy = forget,
};
static const HotbayOpsTable ops_table = {.supports = supports, .run = run};
static const HotbayHandoverTable handover_table = {
    .describe = describe, .adopt = adopt, .commit = commit,
};

const void *hotbay_plugin_query(HotbayBytes name, uint64_t *size) {
#define OFFER(interface, table) if (hotbay_is(name, interface)) return *size = sizeof table, &table
    OFFER(HOTBAY_LIFECYCLE_INTERFACE, lifecycle_table);
    OFFER(HOTBAY_DEVICE_INTERFACE, device_table);
    OFFER(HOTBAY_OPS_INTERFACE, ops_table);
    OFFER(HOTBAY_HANDOVER_INTERFACE, handover_table);
    return NULL;
}
