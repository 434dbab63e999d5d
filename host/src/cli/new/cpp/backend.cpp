// A hotbay backend with one device, which keeps its buffers in the host's memory and adds arrays
// of f32. hotbay.h has the contract of every function here.
//
//     cmake -B build && cmake --build build && cmake --install build
//     hotbay check dist/@ID@.hotbay
//     hotbay install dist/@ID@.hotbay

#include <atomic>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include "hotbay.h"

// What the device can do. `hotbay check` tests each claim.
#define CAPABILITIES HOTBAY_JSON({"kinds": ["@ID@"], "data_types": ["f32"], "ops": ["add"]})

// The host reads this from the file without running any of its code.
HOTBAY_MANIFEST("{" HOTBAY_JSON(
    "abi": 1,
    "id": "@ID@",
    "version": "0.1.0",
    "name": "@ID@",
    "description": "Adds arrays of f32",
    "sealed_bundle": true,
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

namespace {

// What releases a buffer's bytes. Windows has two C runtimes, and neither frees the other's memory.
#if defined(_UCRT)
constexpr char deallocator[] = "ucrtbase!free";
#elif defined(_WIN32)
constexpr char deallocator[] = "msvcrt!free";
#else
constexpr char deallocator[] = "free";
#endif

struct Unsupported : std::runtime_error {
    using runtime_error::runtime_error;
};

// A buffer's handle is the address of one of these.
struct Buffer {
    uint8_t *bytes = nullptr;
    uint64_t size = 0;
    bool is_owned = false; // It is false while another generation is the one to free `bytes`.

    Buffer() = default;
    Buffer(const Buffer &) = delete;
    ~Buffer() {
        if (is_owned) std::free(bytes);
    }

    static Buffer *of(HotbayBuffer handle) { return reinterpret_cast<Buffer *>(handle); }
};

// The host has checked that every range lies inside its buffer.
template <class T = uint8_t> T *at(HotbayBufferRef place) {
    return reinterpret_cast<T *>(Buffer::of(place.buffer)->bytes + place.offset);
}

void write(HotbayJsonSink sink, const std::string &json) {
    sink.write(sink.context, hotbay_text(json.c_str()));
}

bool can_run(HotbayOpCode op, const void *descriptor, uint64_t size) {
    auto add = static_cast<const HotbayBinaryDescriptor *>(descriptor);
    if (op != HOTBAY_OP_ADD || size != sizeof *add) return false;
    return add->flags == 0 && add->data_type == HOTBAY_TYPE_F32;
}

// One file may hold several instances, so all state lives here and none in statics. A method fails by
// throwing.
class Backend {
    uint64_t max_buffer_bytes = 0;
    std::atomic<uint64_t> buffers{0}; // Calls overlap, so what they change is atomic.

    HotbayBuffer handle_of(std::unique_ptr<Buffer> buffer) {
        buffers++;
        return reinterpret_cast<HotbayBuffer>(buffer.release());
    }

  public:
    // ---- Lifecycle ----

    // The place to report a missing driver.
    void validate(HotbayBytes config, HotbayJsonSink findings) {}

    // The config matches the schema and has its defaults, so its only digits are those of the one
    // setting. With more settings, use a JSON library.
    void initialize(HotbayBytes config, HotbayCancel cancel) {
        std::string_view json(reinterpret_cast<const char *>(config.ptr), config.len);
        max_buffer_bytes = std::stoull(std::string(json.substr(json.find_first_of("0123456789"))));
    }

    void start(HotbayCancel cancel) {}
    void stop(HotbayCancel cancel) {}
    void reconfigure(HotbayBytes config) { throw Unsupported("a new config takes a swap"); }
    // Writing nothing means "healthy".
    void health(HotbayDevice device, HotbayJsonSink report) {}
    void metrics(HotbayJsonSink sink) { write(sink, "{\"buffers\": " + std::to_string(buffers) + "}"); }
    void destroy() { delete this; }

    // ---- The device and its memory ----

    // A swap matches devices by `stable_id`, so keep it the same in every build.
    void list(HotbayJsonSink sink) {
        write(sink, "[{" HOTBAY_JSON(
            "handle": 1,
            "ordinal": 0,
            "stable_id": "@ID@-0",
            "name": "@ID@ device",
            "kind": "other",
            "capabilities":) CAPABILITIES "}]");
    }

    void free_memory(HotbayDevice device, uint64_t *out) {
        throw Unsupported("this backend does not report free memory");
    }

    void alloc(HotbayDevice device, uint64_t size, HotbayMemoryKind kind, uint64_t flags,
               HotbayBuffer *out) {
        if (kind != HOTBAY_MEMORY_DEVICE) throw Unsupported("there is only device memory");
        if (flags & ~uint64_t{HOTBAY_ALLOC_ZEROED}) throw Unsupported("a flag is unknown");
        auto buffer = std::make_unique<Buffer>();
        if (size <= max_buffer_bytes) buffer->bytes = static_cast<uint8_t *>(std::calloc(1, size));
        if (!buffer->bytes) throw std::bad_alloc();
        buffer->size = size;
        buffer->is_owned = true;
        *out = handle_of(std::move(buffer));
    }

    void release(HotbayBuffer handle) {
        delete Buffer::of(handle);
        buffers--;
    }

    void host_address(HotbayBuffer buffer, uint64_t *out) {
        throw Unsupported("there is no pinned or unified memory");
    }

    void upload(HotbayStream stream, HotbayBytes from, HotbayBufferRef to) {
        if (from.len) memcpy(at(to), from.ptr, from.len);
    }

    void download(HotbayStream stream, HotbayBufferRef from, uint8_t *to, uint64_t size) {
        memcpy(to, at(from), size);
    }

    void copy(HotbayStream stream, HotbayBufferRef from, HotbayBufferRef to, uint64_t size) {
        memcpy(at(to), at(from), size);
    }

    void fill(HotbayStream stream, HotbayBufferRef to, HotbayBytes pattern, uint64_t count) {
        for (uint64_t i = 0; i < count; i++) memcpy(at(to) + i * pattern.len, pattern.ptr, pattern.len);
    }

    // ---- Streams and events ----
    // Every call here finishes its work before it returns. So a stream is always idle, an event has
    // always happened, and neither needs any state. A real device would queue the work instead.

    void stream_create(HotbayDevice device, HotbayStream *out) { *out = 1; }
    void event_record(HotbayStream stream, HotbayEvent *out) { *out = 1; }
    void wait_for(uint64_t stream_or_event, uint64_t timeout_ns) {}
    void stream_wait_event(HotbayStream stream, HotbayEvent event) {}
    void forget(uint64_t stream_or_event) {}

    void event_elapsed(HotbayEvent from, HotbayEvent to, int64_t *out) {
        throw Unsupported("this backend does not time events");
    }

    // ---- Built-in operations ----

    void run(HotbayStream stream, HotbayOpCode op, const void *descriptor, uint64_t size) {
        if (!can_run(op, descriptor, size)) throw Unsupported("this device has no such operation");
        auto add = static_cast<const HotbayBinaryDescriptor *>(descriptor);
        const float *a = at<float>(add->a), *b = at<float>(add->b);
        float *out = at<float>(add->out);
        for (uint64_t i = 0; i < add->len; i++) out[i] = a[i] + b[i];
    }

    // ---- Handover: a swap keeps buffers where they are ----

    void describe(HotbayBuffer handle, HotbayAllocation *out) {
        *out = {};
        out->deallocator = hotbay_text(deallocator);
        out->address = reinterpret_cast<uintptr_t>(Buffer::of(handle)->bytes);
        out->size = Buffer::of(handle)->size;
        out->kind = HOTBAY_MEMORY_DEVICE;
    }

    // What is declined here, the host copies.
    void adopt(HotbayDevice device, const HotbayAllocation *from, HotbayBuffer *out) {
        if (!hotbay_is(from->deallocator, deallocator) || from->kind != HOTBAY_MEMORY_DEVICE)
            throw Unsupported("that memory is not from malloc");
        auto buffer = std::make_unique<Buffer>();
        buffer->bytes = reinterpret_cast<uint8_t *>(from->address);
        buffer->size = from->size;
        *out = handle_of(std::move(buffer));
    }
};

// ---- The boundary, which no exception may cross ----

template <class Work> HotbayStatus guarded(HotbayErrorSink error, Work work) noexcept {
    try {
        work();
        return HOTBAY_STATUS_OK;
    } catch (const Unsupported &failure) {
        return hotbay_fail(error, HOTBAY_STATUS_UNSUPPORTED, "", failure.what(), "");
    } catch (const std::bad_alloc &) {
        return hotbay_fail(error, HOTBAY_STATUS_OUT_OF_MEMORY, "", "there is too little memory",
                           "allocate less, or raise max_buffer_bytes");
    } catch (const std::exception &failure) {
        return hotbay_fail(error, HOTBAY_STATUS_FAULT, "", failure.what(), "");
    } catch (...) {
        return hotbay_fail(error, HOTBAY_STATUS_FAULT, "", "an exception was thrown", "");
    }
}

// `entry<&Backend::method>` is the method as a table wants it: a function that takes the instance
// first and an error sink last.
template <auto method> struct Entry;
template <class... Args, void (Backend::*method)(Args...)> struct Entry<method> {
    static HotbayStatus call(HotbayInstance instance, Args... args, HotbayErrorSink error) {
        return guarded(error, [&] { (static_cast<Backend *>(instance)->*method)(args...); });
    }
};
template <auto method> constexpr auto entry = Entry<method>::call;

HotbayStatus create(HotbayHost host, HotbayInstance *out, HotbayErrorSink error) {
    return guarded(error, [&] { *out = new Backend; });
}

// True for as long as this file leaves no thread, callback or `thread_local` object behind.
HotbayStatus can_unload(HotbayErrorSink error) { return HOTBAY_STATUS_OK; }

HotbayStatus supports(HotbayInstance instance, HotbayDevice device, HotbayOpCode op,
                      const void *descriptor, uint64_t size) {
    return can_run(op, descriptor, size) ? HOTBAY_STATUS_OK : HOTBAY_STATUS_UNSUPPORTED;
}

void commit(HotbayInstance instance, const HotbayBuffer *buffers, uint64_t count, uint32_t owned) {
    for (uint64_t i = 0; i < count; i++) Buffer::of(buffers[i])->is_owned = owned;
}

// Each table lists its entries in the header's order.
using B = Backend;
constexpr HotbayLifecycleTable lifecycle_table = {
    create, entry<&B::validate>, entry<&B::initialize>, entry<&B::start>, entry<&B::stop>,
    entry<&B::reconfigure>, entry<&B::health>, entry<&B::metrics>, entry<&B::destroy>, can_unload,
};
constexpr HotbayDeviceTable device_table = {
    entry<&B::list>, entry<&B::free_memory>, entry<&B::alloc>, entry<&B::release>,
    entry<&B::host_address>, entry<&B::upload>, entry<&B::download>, entry<&B::copy>,
    entry<&B::fill>, entry<&B::stream_create>, entry<&B::forget>, entry<&B::wait_for>,
    entry<&B::stream_wait_event>, entry<&B::event_record>, entry<&B::wait_for>,
    entry<&B::event_elapsed>, entry<&B::forget>,
};
constexpr HotbayOpsTable ops_table = {supports, entry<&B::run>};
constexpr HotbayHandoverTable handover_table = {entry<&B::describe>, entry<&B::adopt>, commit};

} // namespace

const void *hotbay_plugin_query(HotbayBytes name, uint64_t *size) {
    auto offer = [&](const auto &table) -> const void * { return *size = sizeof table, &table; };
    if (hotbay_is(name, HOTBAY_LIFECYCLE_INTERFACE)) return offer(lifecycle_table);
    if (hotbay_is(name, HOTBAY_DEVICE_INTERFACE)) return offer(device_table);
    if (hotbay_is(name, HOTBAY_OPS_INTERFACE)) return offer(ops_table);
    if (hotbay_is(name, HOTBAY_HANDOVER_INTERFACE)) return offer(handover_table);
    return nullptr;
}
