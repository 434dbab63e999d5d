// Generated from the Rust definitions by plugin-api/header/generate. Do not edit.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
// The C ABI between the host and a plugin: types and constants, no logic.
//
// A plugin carries a JSON manifest in a section named `.hotbay` and exports one function,
// `hotbay_plugin_query`, which hands out tables of functions by name. A published table never
// changes; the ABI grows by new names. `hotbay.lifecycle/1` and `hotbay.device/1` are required.
//
// The manifest needs `abi`, `id` and `version`; `schemas/manifest.json` has its other keys. In
// every JSON document, a reader ignores the keys that it does not know.
//
// Rules for every table:
//
// - No entry is null. One that a backend cannot serve returns `HOTBAY_STATUS_UNSUPPORTED`.
// - Pointers and `HotbayBytes` are borrowed for the call. Whoever allocates frees.
// - A call that fails reports once to its `HotbayErrorSink` and leaves its outputs alone.
// - Enumerations are integers with named constants. An unknown value or flag is "unsupported".
// - Nothing unwinds across a call.
// - The host has validated the arguments: handles are live and belong to one device, and ranges
//   lie inside their buffers. It keeps buffers and kernels alive until queued work has ended.
// - Calls come from any thread. Each says which calls may run beside it.

#ifndef HOTBAY_H
#define HOTBAY_H

#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

// =================================================================================================
// The entry point, and the types that every table uses.

// The value of the manifest's `abi` key.
#define HOTBAY_ABI_VERSION 1

// The section that holds the manifest: UTF-8 JSON, optionally padded with NULs.
#define HOTBAY_MANIFEST_SECTION ".hotbay"

// The name under which a plugin exports its `HotbayQuery` function.
#define HOTBAY_ENTRY_POINT "hotbay_plugin_query"

// How a call ended. The host takes an unknown value for a fault.
typedef uint32_t HotbayStatus;

// The type of an element.
typedef uint32_t HotbayDataType;

// Borrowed bytes. Text is UTF-8, with no terminator.
typedef struct HotbayBytes {
    // The first byte; may be null when `len` is 0.
    const uint8_t *ptr;
    // The number of bytes.
    uint64_t len;
} HotbayBytes;

// Returns the table called `name` and stores its size in bytes, or returns null.
//
// The table stays valid while the plugin is mapped. State: any. Threads: any.
typedef const void *(*HotbayQuery)(struct HotbayBytes name, uint64_t *size);

// Receives a JSON document, in one piece or several.
typedef struct HotbayJsonSink {
    // The first argument of `write`.
    void *context;
    // Appends `text`. Only the thread that was given the sink may call it.
    void (*write)(void *context, struct HotbayBytes text);
} HotbayJsonSink;

// Receives the reason why a call failed.
typedef struct HotbayErrorSink {
    // The first argument of `report`.
    void *context;
    // Takes a short kebab-case code such as `no-driver`, what happened, and what to do about it.
    // Any may be empty. Only the thread that was given the sink may call it.
    void (*report)(void *context,
                   struct HotbayBytes code,
                   struct HotbayBytes message,
                   struct HotbayBytes help);
} HotbayErrorSink;

// One backend, as made by `create`. An image may hold several at once.
typedef void *HotbayInstance;

// A device. Like every handle it is opaque, not zero, and chosen by the backend.
typedef uint64_t HotbayDevice;

// An allocation on a device.
typedef uint64_t HotbayBuffer;

// A queue of work that runs in order.
typedef uint64_t HotbayStream;

// A point in a stream.
typedef uint64_t HotbayEvent;

// Compiled code on a device.
typedef uint64_t HotbayKernel;

// A place in a buffer.
typedef struct HotbayBufferRef {
    // The buffer.
    HotbayBuffer buffer;
    // Bytes from its start; a multiple of the element's size.
    uint64_t offset;
} HotbayBufferRef;

// One element of a type named elsewhere: its bytes come first in memory, and the rest is zero.
typedef uint64_t HotbayScalarBits;

// Done.
#define HOTBAY_STATUS_OK 0

// The caller made a mistake. Nothing was done.
#define HOTBAY_STATUS_INVALID 1

// The backend or the device does not offer this. Nothing was done.
#define HOTBAY_STATUS_UNSUPPORTED 2

// The device has too little memory.
#define HOTBAY_STATUS_OUT_OF_MEMORY 3

// It cannot be done now, or on this machine. The host may try again later.
#define HOTBAY_STATUS_UNAVAILABLE 4

// The backend or its driver failed. This counts against the device's health.
#define HOTBAY_STATUS_FAULT 5

// The device is unusable until the process restarts.
#define HOTBAY_STATUS_DEVICE_LOST 6

// A wait ran out of time and the work goes on. This is no failure and reports nothing.
#define HOTBAY_STATUS_PENDING 7

// IEEE 754 binary16.
#define HOTBAY_TYPE_F16 1

// bfloat16: the upper half of a binary32.
#define HOTBAY_TYPE_BF16 2

// IEEE 754 binary32.
#define HOTBAY_TYPE_F32 3

// IEEE 754 binary64.
#define HOTBAY_TYPE_F64 4

// Signed, 8 bits.
#define HOTBAY_TYPE_I8 5

// Signed, 16 bits.
#define HOTBAY_TYPE_I16 6

// Signed, 32 bits.
#define HOTBAY_TYPE_I32 7

// Signed, 64 bits.
#define HOTBAY_TYPE_I64 8

// Unsigned, 8 bits.
#define HOTBAY_TYPE_U8 9

// Unsigned, 16 bits.
#define HOTBAY_TYPE_U16 10

// Unsigned, 32 bits.
#define HOTBAY_TYPE_U32 11

// Unsigned, 64 bits.
#define HOTBAY_TYPE_U64 12

// =================================================================================================
// What the host offers to a plugin.

// The name of `HotbayLogService`.
#define HOTBAY_LOG_SERVICE "hotbay.log/1"

// The name of `HotbayThreadExitService`.
#define HOTBAY_THREAD_EXIT_SERVICE "hotbay.thread-exit/1"

// The name of `HotbayKeepService`.
#define HOTBAY_KEEP_SERVICE "hotbay.keep/1"

// How much a log record matters.
typedef uint32_t HotbayLogLevel;

// The host's services, looked up by name as a plugin's tables are.
//
// It and every table that it returns stay valid while the plugin is mapped.
typedef struct HotbayHost {
    // The first argument of `query` and of every service function.
    void *context;
    // Returns the service called `name` and stores its size, or returns null. Threads: any.
    const void *(*query)(void *context, HotbayBytes name, uint64_t *size);
} HotbayHost;

// Writes to the program's log. Threads: any.
typedef struct HotbayLogService {
    // Returns 1 if a record of this level would be kept, else 0.
    uint32_t (*enabled)(void *context, HotbayLogLevel level);
    // Writes one record.
    void (*log)(void *context, HotbayLogLevel level, HotbayBytes message);
} HotbayLogService;

// Code of the plugin's that runs when a thread ends.
typedef struct HotbayThreadExit {
    // Runs on the thread that is ending.
    void (*run)(void);
} HotbayThreadExit;

// Runs a plugin's thread-local destructors without tying the plugin to the thread's life.
typedef struct HotbayThreadExitService {
    // Has `exit` run once when the calling thread ends, unless the plugin was unmapped before.
    // The plugin stays mapped while it runs.
    //
    // Returns 1, or 0 if the thread is already too far into its exit. Threads: any.
    uint32_t (*register_)(void *context, struct HotbayThreadExit exit);
} HotbayThreadExitService;

// Holds a driver's handles, such as a context, for all generations of all plugins in the process.
typedef struct HotbayKeepService {
    // Returns the handle kept under `name`. If there is none, it keeps `handle` until the process
    // ends and returns that; a `handle` of 0 only looks.
    //
    // A kept handle is never released, and must need no plugin's code. Threads: any.
    uint64_t (*keep)(void *context, HotbayBytes name, uint64_t handle);
} HotbayKeepService;

// Something failed.
#define HOTBAY_LOG_ERROR 1

// Something deserves a look.
#define HOTBAY_LOG_WARN 2

// Normal progress.
#define HOTBAY_LOG_INFO 3

// Detail for debugging.
#define HOTBAY_LOG_DEBUG 4

// Finer detail.
#define HOTBAY_LOG_TRACE 5

// =================================================================================================
// `hotbay.lifecycle/1`: an instance from its creation to its end.

// The name of `HotbayLifecycleTable`, which every plugin has.
#define HOTBAY_LIFECYCLE_INTERFACE "hotbay.lifecycle/1"

// Tells a slow step that the host no longer waits for it.
typedef struct HotbayCancel {
    // The argument of `is_cancelled`.
    void *context;
    // Returns 1 once the step should give up, else 0. Threads: any, until the step returns.
    uint32_t (*is_cancelled)(void *context);
} HotbayCancel;

// The order is `create`, `validate`, `initialize`, then `start` and `stop` in turn, `destroy`.
//
// Those six run one at a time, with no other call on the instance in progress. One that has
// nothing to do returns "ok": any other status fails the step.
typedef struct HotbayLifecycleTable {
    // Makes an instance, without touching a driver or a device.
    HotbayStatus (*create)(HotbayHost host, HotbayInstance *out, HotbayErrorSink error);
    // Says what stands against `config` on this machine. The config is JSON that matches the
    // manifest's schema, with defaults filled in. A relative path whose schema has
    // `"format": "path"` has been joined to the config file's folder.
    //
    // Writes nothing, or an array of `{"severity": "error" or "warning", "code", "message",
    // "help"}`. After an error whose code is `bad-config`, no other backend stands in for this
    // one. State: loaded.
    HotbayStatus (*validate)(HotbayInstance instance,
                             HotbayBytes config,
                             HotbayJsonSink findings,
                             HotbayErrorSink error);
    // Takes the config and finds the devices. State: loaded.
    HotbayStatus (*initialize)(HotbayInstance instance,
                               HotbayBytes config,
                               struct HotbayCancel cancel,
                               HotbayErrorSink error);
    // Gets ready for work. State: initialized or stopped.
    HotbayStatus (*start)(HotbayInstance instance, struct HotbayCancel cancel, HotbayErrorSink error);
    // Goes idle. Queued work has ended. Handles stay valid: they can be destroyed while stopped,
    // and used again after `start`. State: running.
    HotbayStatus (*stop)(HotbayInstance instance, struct HotbayCancel cancel, HotbayErrorSink error);
    // Applies all of a new config, or none of it. On any failure the host swaps in a new
    // instance instead, so "unsupported" is a fine answer.
    //
    // State: running. Threads: beside any call of another table.
    HotbayStatus (*reconfigure)(HotbayInstance instance, HotbayBytes config, HotbayErrorSink error);
    // Checks one device, cheaply. Writes nothing for "healthy", or `{"status": "healthy",
    // "degraded", "unhealthy" or "critical", "reason"}`.
    //
    // State: running. Threads: beside any call that needs that state.
    HotbayStatus (*health)(HotbayInstance instance,
                           HotbayDevice device,
                           HotbayJsonSink report,
                           HotbayErrorSink error);
    // Writes nothing, or an object of named numbers.
    //
    // State: running. Threads: beside any call that needs that state.
    HotbayStatus (*metrics)(HotbayInstance instance, HotbayJsonSink metrics, HotbayErrorSink error);
    // Ends the instance, even if it reports a failure. Every handle has been destroyed.
    // State: any but running.
    HotbayStatus (*destroy)(HotbayInstance instance, HotbayErrorSink error);
    // Says whether the code may be unmapped. It may if no thread of its own is alive and nothing
    // outside, such as a thread-local destructor or a callback, points into it.
    //
    // "Pending" asks the host to try again shortly. After a failure the code stays mapped, and
    // the message is reported as the reason. State: every instance is destroyed.
    HotbayStatus (*can_unload)(HotbayErrorSink error);
} HotbayLifecycleTable;

// =================================================================================================
// `hotbay.device/1`: devices, memory, streams and events.

// The name of `HotbayDeviceTable`, which every plugin has.
#define HOTBAY_DEVICE_INTERFACE "hotbay.device/1"

// The allocation reads as zeros, from any stream, once `alloc` returns.
#define HOTBAY_ALLOC_ZEROED 1

// Where an allocation lives.
typedef uint32_t HotbayMemoryKind;

// State: running; `free` and the two `destroy` calls also while stopped.
//
// Threads: calls that take one stream come one at a time. All others may overlap.
//
// Work that is queued and then fails is reported by the stream's next `stream_wait`, and by
// every event recorded between the failure and that wait.
typedef struct HotbayDeviceTable {
    // Writes an array, best device first, of `{"handle", "ordinal", "stable_id", "name", "kind",
    // "capabilities"}`. The kind is `cpu`, `gpu`, `npu` or `other`. No two devices share a
    // handle, an ordinal or a stable id. `schemas/device.json` has the optional keys.
    //
    // It makes no context on a device. A device keeps its handle for the life of the instance.
    HotbayStatus (*list)(HotbayInstance instance, HotbayJsonSink devices, HotbayErrorSink error);
    // Stores how many bytes could be allocated now.
    HotbayStatus (*free_memory)(HotbayInstance instance,
                                HotbayDevice device,
                                uint64_t *out,
                                HotbayErrorSink error);
    // Allocates `size` bytes, never 0, aligned for every type. Unless zeroed, the bytes are
    // arbitrary but safe to read.
    HotbayStatus (*alloc)(HotbayInstance instance,
                          HotbayDevice device,
                          uint64_t size,
                          HotbayMemoryKind kind,
                          uint64_t flags,
                          HotbayBuffer *out,
                          HotbayErrorSink error);
    // Releases the handle, and the memory if this instance owns it.
    HotbayStatus (*free)(HotbayInstance instance, HotbayBuffer buffer, HotbayErrorSink error);
    // Stores where the host sees a pinned or unified buffer for as long as its memory lives.
    HotbayStatus (*host_address)(HotbayInstance instance,
                                 HotbayBuffer buffer,
                                 uint64_t *out,
                                 HotbayErrorSink error);
    // Copies `from` to the device, and is done with it on return. The stream is idle.
    HotbayStatus (*upload)(HotbayInstance instance,
                           HotbayStream stream,
                           HotbayBytes from,
                           HotbayBufferRef to,
                           HotbayErrorSink error);
    // Copies `size` bytes to `to`, where they are on return. The stream is idle.
    HotbayStatus (*download)(HotbayInstance instance,
                             HotbayStream stream,
                             HotbayBufferRef from,
                             uint8_t *to,
                             uint64_t size,
                             HotbayErrorSink error);
    // Queues a copy of `size` bytes, never 0, between two buffers.
    HotbayStatus (*copy)(HotbayInstance instance,
                         HotbayStream stream,
                         HotbayBufferRef from,
                         HotbayBufferRef to,
                         uint64_t size,
                         HotbayErrorSink error);
    // Queues writing `pattern`, of 1, 2, 4 or 8 bytes, `count` times, never 0.
    HotbayStatus (*fill)(HotbayInstance instance,
                         HotbayStream stream,
                         HotbayBufferRef to,
                         HotbayBytes pattern,
                         uint64_t count,
                         HotbayErrorSink error);
    // Makes a stream that waits for no other.
    HotbayStatus (*stream_create)(HotbayInstance instance,
                                  HotbayDevice device,
                                  HotbayStream *out,
                                  HotbayErrorSink error);
    // Destroys an idle stream. Its events may outlive it.
    HotbayStatus (*stream_destroy)(HotbayInstance instance,
                                   HotbayStream stream,
                                   HotbayErrorSink error);
    // Waits up to `timeout_ns` for the queued work; 0 only looks. Any status but "pending"
    // means that the stream is idle, and a failure is reported only once.
    HotbayStatus (*stream_wait)(HotbayInstance instance,
                                HotbayStream stream,
                                uint64_t timeout_ns,
                                HotbayErrorSink error);
    // Holds back the stream's later work until `event`, of the same device, has happened.
    // The event may be destroyed before that.
    HotbayStatus (*stream_wait_event)(HotbayInstance instance,
                                      HotbayStream stream,
                                      HotbayEvent event,
                                      HotbayErrorSink error);
    // Makes an event that happens when the work queued so far has ended.
    HotbayStatus (*event_record)(HotbayInstance instance,
                                 HotbayStream stream,
                                 HotbayEvent *out,
                                 HotbayErrorSink error);
    // Waits up to `timeout_ns` for the event; 0 only looks. Any status but "pending" means that
    // it has happened.
    HotbayStatus (*event_wait)(HotbayInstance instance,
                               HotbayEvent event,
                               uint64_t timeout_ns,
                               HotbayErrorSink error);
    // Stores the nanoseconds from one event to another, negative if `to` came first. Both have
    // happened, on one device. Needed only by a device that claims `profiling`.
    HotbayStatus (*event_elapsed)(HotbayInstance instance,
                                  HotbayEvent from,
                                  HotbayEvent to,
                                  int64_t *out,
                                  HotbayErrorSink error);
    // Destroys an event, whether or not it has happened.
    HotbayStatus (*event_destroy)(HotbayInstance instance, HotbayEvent event, HotbayErrorSink error);
} HotbayDeviceTable;

// The device's own memory. Every device has it.
#define HOTBAY_MEMORY_DEVICE 1

// Host memory that the device reaches without a staging copy.
#define HOTBAY_MEMORY_PINNED 2

// Memory with one address for the host and the device.
#define HOTBAY_MEMORY_UNIFIED 3

// =================================================================================================
// `hotbay.ops/1`: built-in operations, which need no compiler.
//
// Half types compute in f32 and round once. Integers wrap. An output never overlaps an input.

// The name of `HotbayOpsTable`.
#define HOTBAY_OPS_INTERFACE "hotbay.ops/1"

// `a` is stored as `k` rows of `m`.
#define HOTBAY_MATMUL_TRANSPOSE_A 1

// `b` is stored as `n` rows of `k`.
#define HOTBAY_MATMUL_TRANSPOSE_B 2

// An operation. Each has its own descriptor, which starts with 64 bits of flags.
typedef uint32_t HotbayOpCode;

// A batch of row-major matrices.
typedef struct HotbayMatrixRef {
    // The first element.
    HotbayBufferRef data;
    // Elements from one stored row to the next.
    uint64_t leading;
    // Elements from one matrix to the next. 0 shares one input among the batch.
    uint64_t stride;
} HotbayMatrixRef;

// `batch` products of `m` by `k` and `k` by `n`. Of the sizes only `k` may be 0.
typedef struct HotbayMatmulDescriptor {
    // `HOTBAY_MATMUL_TRANSPOSE_A` and `HOTBAY_MATMUL_TRANSPOSE_B`.
    uint64_t flags;
    // The type of `a` and `b`.
    HotbayDataType input_type;
    // The type of `c`.
    HotbayDataType output_type;
    // Rows of the result.
    uint64_t m;
    // The length of each dot product.
    uint64_t k;
    // Columns of the result.
    uint64_t n;
    // The number of products.
    uint64_t batch;
    // Scales the product. A whole number for integer types.
    double alpha;
    // Scales the old `c`. When it is 0, `c` is not read. A whole number for integer types.
    double beta;
    // The left factor.
    struct HotbayMatrixRef a;
    // The right factor.
    struct HotbayMatrixRef b;
    // The result. No two of its elements share a place.
    struct HotbayMatrixRef c;
} HotbayMatmulDescriptor;

// An operation on two arrays, element by element.
typedef struct HotbayBinaryDescriptor {
    // None is defined.
    uint64_t flags;
    // The type of all three arrays.
    HotbayDataType data_type;
    // Always 0.
    uint32_t reserved;
    // Elements in each, never 0.
    uint64_t len;
    // The left operand.
    HotbayBufferRef a;
    // The right operand.
    HotbayBufferRef b;
    // The result.
    HotbayBufferRef out;
} HotbayBinaryDescriptor;

// A scaled array added to another, in place.
typedef struct HotbayAxpyDescriptor {
    // None is defined.
    uint64_t flags;
    // The type of `alpha` and both arrays.
    HotbayDataType data_type;
    // Always 0.
    uint32_t reserved;
    // Elements in each, never 0.
    uint64_t len;
    // The scale.
    HotbayScalarBits alpha;
    // The array that is scaled.
    HotbayBufferRef x;
    // The array that is added to.
    HotbayBufferRef y;
} HotbayAxpyDescriptor;

// One result for each row of a dense matrix.
typedef struct HotbayReduceDescriptor {
    // None is defined.
    uint64_t flags;
    // The type of `input`.
    HotbayDataType input_type;
    // The type of `out`.
    HotbayDataType output_type;
    // The number of results, never 0.
    uint64_t rows;
    // Elements in each row.
    uint64_t cols;
    // The matrix.
    HotbayBufferRef input;
    // The results.
    HotbayBufferRef out;
} HotbayReduceDescriptor;

// State: running. Threads: calls that take one stream come one at a time.
typedef struct HotbayOpsTable {
    // Returns "ok" if the device can run the descriptor of `size` bytes, else "unsupported".
    // The descriptor's buffers are 0. It makes no context on the device.
    HotbayStatus (*supports)(HotbayInstance instance,
                             HotbayDevice device,
                             HotbayOpCode op,
                             const void *descriptor,
                             uint64_t size);
    // Queues the operation, or returns "unsupported": the host does not ask first.
    HotbayStatus (*run)(HotbayInstance instance,
                        HotbayStream stream,
                        HotbayOpCode op,
                        const void *descriptor,
                        uint64_t size,
                        HotbayErrorSink error);
} HotbayOpsTable;

// `c = alpha * a * b + beta * c`, described by `HotbayMatmulDescriptor`.
#define HOTBAY_OP_MATMUL 1

// `out = a + b`, described by `HotbayBinaryDescriptor`.
#define HOTBAY_OP_ADD 2

// `out = a * b`, described by `HotbayBinaryDescriptor`.
#define HOTBAY_OP_MUL 3

// `y = alpha * x + y`, described by `HotbayAxpyDescriptor`.
#define HOTBAY_OP_AXPY 4

// The sum of each row, described by `HotbayReduceDescriptor`. An empty row gives 0.
#define HOTBAY_OP_SUM 5

// The greatest of each row, described by `HotbayReduceDescriptor`. NaN wins. No row is empty.
#define HOTBAY_OP_MAX 6

// =================================================================================================
// `hotbay.kernel/1`: code that the program supplies.

// The name of `HotbayKernelTable`.
#define HOTBAY_KERNEL_INTERFACE "hotbay.kernel/1"

// One argument of a launch: a scalar if `data.buffer` is 0, else a range of a buffer.
typedef struct HotbayArgument {
    // The type of the scalar, or of the range's elements.
    HotbayDataType data_type;
    // Always 0.
    uint32_t reserved;
    // The scalar.
    HotbayScalarBits scalar;
    // Where the range starts.
    HotbayBufferRef data;
    // Elements in the range.
    uint64_t len;
} HotbayArgument;

// How much of a kernel to run.
typedef struct HotbayLaunch {
    // None is defined.
    uint64_t flags;
    // For a map or a reduction: rows, never 0.
    uint64_t rows;
    // For a map or a reduction: elements in each row. Only a reduction's may be 0.
    uint64_t cols;
    // For a native kernel: blocks in each dimension, none 0.
    uint32_t grid[3];
    // For a native kernel: threads of a block in each dimension, none 0.
    uint32_t block[3];
    // For a native kernel: bytes of dynamic shared memory for each block.
    uint64_t shared_bytes;
} HotbayLaunch;

// State: running; `destroy` also while stopped.
//
// Threads: calls that take one stream come one at a time. All others may overlap.
typedef struct HotbayKernelTable {
    // Builds `code`. `signature` is JSON: `{"form", "language", "name", "params": [{"name",
    // "type", "role"}], "reduction"}`. Any other key is a hint, and may be ignored; an unknown
    // value is "unsupported".
    //
    // - `form`: `map` or `reduce`, in the language `portable`; or `native`, in `cuda-c`, `ptx`,
    //   `cubin`, `opencl-c` or a backend's own, with `name` as the entry point.
    // - `type`: `f16`, `bf16`, `f32`, `f64`, `i8` to `i64`, or `u8` to `u64`.
    // - `role`: `scalar`; `input`, `output` or `inout`, with an element for each index; or
    //   `table`, which is read anywhere.
    // - `reduction`: `sum`, `product`, `min` or `max`; null unless the form is `reduce`.
    //
    // Portable code is C statements that run once for each element. They see each parameter's
    // value by its name, half types as `f32` and an output as 0 at first; a table `t` as `t[j]`,
    // `at(t, j)` and `t_len`; `i`, `row`, `col` and `cols` as `i64`; the types by the names
    // above; and C's math functions, for either float type. A reduction combines the values of
    // its one output over each row.
    //
    // Code that does not compile is the caller's mistake, reported with the compiler's words.
    HotbayStatus (*compile)(HotbayInstance instance,
                            HotbayDevice device,
                            HotbayBytes signature,
                            HotbayBytes code,
                            HotbayKernel *out,
                            HotbayErrorSink error);
    // Queues a run. The `count` arguments match the signature's parameters, in order.
    HotbayStatus (*launch)(HotbayInstance instance,
                           HotbayStream stream,
                           HotbayKernel kernel,
                           const struct HotbayLaunch *launch,
                           const struct HotbayArgument *arguments,
                           uint64_t count,
                           HotbayErrorSink error);
    // Destroys a kernel.
    HotbayStatus (*destroy)(HotbayInstance instance, HotbayKernel kernel, HotbayErrorSink error);
} HotbayKernelTable;

// =================================================================================================
// `hotbay.handover/1`: buffers pass from one generation to the next with no byte moved.
//
// The old generation describes each buffer and the new one adopts it, which only borrows. When
// all are adopted, `commit` moves the ownership. Until then either side can back out.

// The name of `HotbayHandoverTable`.
#define HOTBAY_HANDOVER_INTERFACE "hotbay.handover/1"

// A whole allocation, in terms that need neither plugin's code.
typedef struct HotbayAllocation {
    // The function that releases it, which outlives both plugins: `free`, `munmap`, `HeapFree`
    // (of the process's heap), `VirtualFree`, `cuMemFree`, `cuMemFreeHost`, `clReleaseMemObject`.
    // The text stays valid while the describing instance lives.
    HotbayBytes deallocator;
    // What that function takes: an address, or a driver's handle.
    uint64_t address;
    // Bytes allocated, which may be more than were asked for.
    uint64_t size;
    // The driver's context that owns it, or 0.
    uint64_t context;
    // The kind that was asked for.
    HotbayMemoryKind kind;
    // Always 0.
    uint32_t reserved;
} HotbayAllocation;

// State: running. Threads: any, one at a time, while no work is queued and no call is using
// the buffers.
typedef struct HotbayHandoverTable {
    // Describes a buffer. "Unsupported" has the host copy it instead.
    HotbayStatus (*describe)(HotbayInstance instance,
                             HotbayBuffer buffer,
                             struct HotbayAllocation *out,
                             HotbayErrorSink error);
    // Borrows an allocation that an earlier generation described. "Unsupported", the answer to
    // an unknown deallocator, has the host copy it instead.
    //
    // Until the commit, freeing `out` releases the handle and leaves the memory alone.
    HotbayStatus (*adopt)(HotbayInstance instance,
                          HotbayDevice device,
                          const struct HotbayAllocation *from,
                          HotbayBuffer *out,
                          HotbayErrorSink error);
    // Makes the instance the owner of `count` buffers' memory if `owned` is 1, or a mere
    // borrower if it is 0. It cannot fail.
    void (*commit)(HotbayInstance instance,
                   const HotbayBuffer *buffers,
                   uint64_t count,
                   uint32_t owned);
} HotbayHandoverTable;

// =================================================================================================
// `hotbay.native/1`: the driver's own pointers and streams, lent to another library.

// The name of `HotbayNativeTable`.
#define HOTBAY_NATIVE_INTERFACE "hotbay.native/1"

// State: running. Threads: `enter`, any `address` calls and `leave` come from one thread, with
// no other call on the stream between them.
typedef struct HotbayNativeTable {
    // Readies the calling thread to use the driver, and stores the driver's stream. A backend
    // that has no such thing waits for the queued work and stores 0.
    HotbayStatus (*enter)(HotbayInstance instance,
                          HotbayStream stream,
                          uint64_t *out,
                          HotbayErrorSink error);
    // Stores the driver's pointer or handle for the start of a buffer.
    HotbayStatus (*address)(HotbayInstance instance,
                            HotbayBuffer buffer,
                            uint64_t *out,
                            HotbayErrorSink error);
    // Undoes what a successful `enter` did to the thread.
    HotbayStatus (*leave)(HotbayInstance instance, HotbayStream stream, HotbayErrorSink error);
} HotbayNativeTable;

// =================================================================================================
// `hotbay.call/1`: named ops, which the manifest defines.
//
// A backend may offer the table beside its others. An *op plugin* offers it in place of devices: its
// manifest has `op_memory`, its `list` writes an empty array, and no other entry of its device table
// is called. Its `health` is asked about `HOTBAY_OP_PLUGIN_DEVICE`.

// The name of `HotbayCallTable`.
#define HOTBAY_CALL_INTERFACE "hotbay.call/1"

// The `code` of a signed integer, as in DLPack's `DLDataTypeCode`.
#define HOTBAY_TENSOR_INT 0

// The `code` of an unsigned integer.
#define HOTBAY_TENSOR_UINT 1

// The `code` of an IEEE 754 number.
#define HOTBAY_TENSOR_FLOAT 2

// The `code` of bfloat16.
#define HOTBAY_TENSOR_BFLOAT 4

// Whose memory a tensor is in. The values are those of DLPack's `DLDeviceType`.
typedef int32_t HotbayTensorSpace;

// One op with its attributes, ready to run on one device.
typedef uint64_t HotbayPlan;

// The layout of DLPack's `DLDevice`.
typedef struct HotbayTensorDevice {
    // The sort of memory.
    HotbayTensorSpace device_type;
    // The device's ordinal within its backend, or 0 for the host.
    int32_t device_id;
} HotbayTensorDevice;

// The layout of DLPack's `DLDataType`.
typedef struct HotbayTensorType {
    // The sort of number, such as `HOTBAY_TENSOR_FLOAT`.
    uint8_t code;
    // The size of an element. It is 0 for an optional operand that is absent.
    uint8_t bits;
    // Always 1.
    uint16_t lanes;
} HotbayTensorType;

// One operand. It has the layout of DLPack's `DLTensor`, so a pointer to one can be passed as that.
typedef struct HotbayTensor {
    // The first element, aligned only for its own type. With `HOTBAY_TENSOR_OTHER` it is what
    // `hotbay.native/1` lends for the buffer.
    void *data;
    // Where it is.
    struct HotbayTensorDevice device;
    // The number of axes, at most 8.
    int32_t ndim;
    // The type of its elements.
    struct HotbayTensorType dtype;
    // The length of each axis, which may be 0.
    const int64_t *shape;
    // The distance in elements between neighbours on each axis. It is always given, and never
    // negative. The elements of an input may coincide. No other operand shares an element with an
    // operand that is written, and neither do two of that operand's own places.
    const int64_t *strides;
    // Bytes from `data` to the first element. It is 0 unless the space is `HOTBAY_TENSOR_OTHER`.
    uint64_t byte_offset;
} HotbayTensor;

// The value of a scalar.
typedef struct HotbayNumber {
    // The value of an `i64`, and 0 for an `f64`.
    int64_t integer;
    // The value of an `f64`, and the nearest to that of an `i64`.
    double real;
} HotbayNumber;

// An attribute that is a number or a boolean, for a plugin that has no JSON reader.
typedef struct HotbayNumericAttribute {
    // Its key.
    HotbayBytes name;
    // Its value. True is 1, and false is 0.
    double value;
} HotbayNumericAttribute;

// What to make a plan for.
typedef struct HotbayPlanRequest {
    // A name that the manifest defines, such as `acme.attention/1`.
    HotbayBytes name;
    // A JSON object that matches the definition's schema, with defaults filled in.
    HotbayBytes attributes;
    // Those of its members that are numbers or booleans.
    const struct HotbayNumericAttribute *numbers;
    // How many there are.
    uint64_t number_count;
    // Where the operands will be.
    struct HotbayTensorDevice device;
} HotbayPlanRequest;

// Work that comes in pieces.
typedef struct HotbayPieces {
    // The first argument of `run`.
    void *context;
    // Does one piece. Threads: any, and several at once.
    void (*run)(void *context, uint64_t index);
    // The number of pieces.
    uint64_t count;
} HotbayPieces;

// Lends an op the process's compute threads, so that it needs no pool of its own.
typedef struct HotbayParallel {
    // The first argument of `run`.
    void *context;
    // Does each piece once, on the calling thread and on any that are idle, and returns when all
    // have ended. All may run on one thread, so no piece may wait for another.
    void (*run)(void *context, struct HotbayPieces pieces);
} HotbayParallel;

// One call. The host has checked it against the op's definition, and some operand that is written
// has an element.
typedef struct HotbayCall {
    // The operands, in the definition's order.
    const struct HotbayTensor *operands;
    // How many there are.
    uint64_t operand_count;
    // Bit `i` is set if operand `i` may be written.
    uint64_t writable;
    // The scalars, in the definition's order.
    const struct HotbayNumber *scalars;
    // How many there are.
    uint64_t scalar_count;
    // The driver's stream, as `hotbay.native/1` lends it, with the thread ready to use the driver.
    // It is 0 for the host's memory.
    uint64_t stream;
    // Scratch memory beside the operands, aligned for every type, with arbitrary contents. It is
    // this call's alone until its work has ended.
    void *workspace;
    // Its size in bytes: what the plan asked for.
    uint64_t workspace_size;
    // It is valid until the call returns.
    struct HotbayParallel parallel;
} HotbayCall;

// State: running; `release` also while stopped. Threads: all calls may overlap, even on one plan, and
// with those of any other table. `run` counts as a call on the stream that it is given.
typedef struct HotbayCallTable {
    // Makes a plan. No driver's context is current. After "unsupported" the host does without this
    // provider for these attributes on this device.
    HotbayStatus (*prepare)(HotbayInstance instance,
                            const struct HotbayPlanRequest *request,
                            HotbayPlan *out,
                            HotbayErrorSink error);
    // Stores how many bytes of workspace a call needs. It is asked before each call, when the
    // operands' `data`, the stream and the workspace are still 0.
    HotbayStatus (*workspace)(HotbayInstance instance,
                              HotbayPlan plan,
                              const struct HotbayCall *call,
                              uint64_t *out,
                              HotbayErrorSink error);
    // On the host's memory, does the work before it returns. Elsewhere, queues it on the stream.
    // It writes every element of every output, and reads none of those first.
    //
    // "Unsupported", here or from `workspace`, has the host try the next provider. It must come
    // before anything is written.
    HotbayStatus (*run)(HotbayInstance instance,
                        HotbayPlan plan,
                        const struct HotbayCall *call,
                        HotbayErrorSink error);
    // Destroys a plan, all of whose work has ended. No driver's context is current.
    HotbayStatus (*release)(HotbayInstance instance, HotbayPlan plan, HotbayErrorSink error);
} HotbayCallTable;

// Stands for an op plugin as a whole, where a call needs a device.
#define HOTBAY_OP_PLUGIN_DEVICE 1

// The process's own.
#define HOTBAY_TENSOR_HOST 1

// A CUDA device's.
#define HOTBAY_TENSOR_CUDA 2

// That of another sort of device. Only its own backend is given such a tensor.
#define HOTBAY_TENSOR_OTHER 12

// =================================================================================================
// `hotbay.threads/1`: a backend's compute threads, lent to the named ops that run on its streams.

// The name of `HotbayThreadsTable`. For a backend without it, the host starts threads of its own.
#define HOTBAY_THREADS_INTERFACE "hotbay.threads/1"

// State: running. Threads: beside any call that needs that state, and from within a piece.
typedef struct HotbayThreadsTable {
    // Serves `HotbayParallel`, whose contract it has.
    void (*share)(HotbayInstance instance, HotbayPieces pieces);
} HotbayThreadsTable;

// =================================================================================================
// `hotbay.fence/1`: events that are never timed, which many drivers make more cheaply.

// The name of `HotbayFenceTable`. Without it, the host calls `event_record` instead.
#define HOTBAY_FENCE_INTERFACE "hotbay.fence/1"

// State: running. Threads: as for every call that takes a stream.
typedef struct HotbayFenceTable {
    // Does what `event_record` does, for an event that is never given to `event_elapsed`. The
    // host follows a busy stream's progress by such events, and makes thousands in a second.
    HotbayStatus (*record)(HotbayInstance instance,
                           HotbayStream stream,
                           HotbayEvent *out,
                           HotbayErrorSink error);
} HotbayFenceTable;

// =================================================================================================
// `hotbay.import/1`: buffers over memory that the backend does not own.

// The name of `HotbayImportTable`.
#define HOTBAY_IMPORT_INTERFACE "hotbay.import/1"

// An earlier instance had this buffer already, so it is taken even past the memory limit.
#define HOTBAY_IMPORT_EXISTING 1

// Whose addresses a range is given in.
typedef uint32_t HotbayAddressSpace;

// Memory that its owner keeps alive until the buffer over it has been freed.
typedef struct HotbayForeignRange {
    // Its first byte, aligned for the type of its elements. Pinned memory starts a page, and shares
    // no page with another buffer.
    uint64_t address;
    // Its length in bytes, never 0.
    uint64_t size;
    // The space that `address` is in.
    HotbayAddressSpace space;
    // The kind of buffer to make.
    HotbayMemoryKind kind;
    // Any of the `IMPORT_` flags.
    uint64_t flags;
} HotbayForeignRange;

// State: running. Threads: beside any call that needs that state, and while work is queued.
typedef struct HotbayImportTable {
    // Makes a buffer over `range`, whose bytes it leaves as they are. The buffer counts towards
    // the backend's memory limit as an allocation does. Freeing it releases the handle alone.
    //
    // The answer is "unsupported" if the device cannot use that space for that kind of buffer.
    HotbayStatus (*import)(HotbayInstance instance,
                           HotbayDevice device,
                           const struct HotbayForeignRange *range,
                           HotbayBuffer *out,
                           HotbayErrorSink error);
} HotbayImportTable;

// The process's own. The host reads and writes such memory directly, with no `upload` or
// `download`, whenever no queued work uses it.
#define HOTBAY_SPACE_HOST 1

// The device's, as `hotbay.native/1` lends them and `hotbay.shared/0` maps them.
#define HOTBAY_SPACE_DEVICE 2

// =================================================================================================
// `hotbay.pool/1`: freed memory that a backend keeps for reuse.

// The name of `HotbayPoolTable`. A backend that keeps no freed memory needs none.
#define HOTBAY_POOL_INTERFACE "hotbay.pool/1"

// State: running. Threads: beside any call that needs that state.
typedef struct HotbayPoolTable {
    // Gives all the freed memory that the instance keeps on a device back to the driver or the
    // system. It may wait for the device's work, and it makes no context.
    //
    // The host calls it when a trial or the next generation needs room, and when the program asks.
    HotbayStatus (*trim)(HotbayInstance instance, HotbayDevice device, HotbayErrorSink error);
    // Stores the most freed memory that may be kept on a device. Where the host owns the memory,
    // it is the host that keeps freed buffers, within this limit. It makes no context.
    HotbayStatus (*limit)(HotbayInstance instance,
                          HotbayDevice device,
                          uint64_t *out,
                          HotbayErrorSink error);
} HotbayPoolTable;

// =================================================================================================
// `hotbay.shared/0`: device memory that outlives the process that made it.
//
// This table is a draft. Unlike every other, it may change or go in any release.
//
// A *block* is device memory that lives for as long as some process has its file descriptor or a
// mapping of it. The host keeps the descriptor, and has each worker process map the block. It makes
// buffers in a mapping with `hotbay.import/1`.

// The name of `HotbaySharedTable`.
#define HOTBAY_SHARED_INTERFACE "hotbay.shared/0"

// State: running; `unmap` also while stopped. Threads: beside any call that needs that state.
typedef struct HotbaySharedTable {
    // Stores the number that the size of each of the device's blocks must be a multiple of.
    // "Unsupported" means that the device has no such memory.
    HotbayStatus (*granularity)(HotbayInstance instance,
                                HotbayDevice device,
                                uint64_t *out,
                                HotbayErrorSink error);
    // Makes a block, and stores its descriptor, which the caller closes.
    HotbayStatus (*create)(HotbayInstance instance,
                           HotbayDevice device,
                           uint64_t size,
                           int32_t *out,
                           HotbayErrorSink error);
    // Maps a whole block for reading and writing, and stores its address. The descriptor is
    // borrowed for the call.
    HotbayStatus (*map)(HotbayInstance instance,
                        HotbayDevice device,
                        int32_t descriptor,
                        uint64_t size,
                        uint64_t *out,
                        HotbayErrorSink error);
    // Lets the device write to a whole mapping if `writable` is 1, or only read it if it is 0.
    HotbayStatus (*protect)(HotbayInstance instance,
                            HotbayDevice device,
                            uint64_t address,
                            uint64_t size,
                            uint32_t writable,
                            HotbayErrorSink error);
    // Ends a mapping, in which no buffer is left.
    HotbayStatus (*unmap)(HotbayInstance instance,
                          HotbayDevice device,
                          uint64_t address,
                          uint64_t size,
                          HotbayErrorSink error);
} HotbaySharedTable;

// The one function that a plugin defines and exports. `HotbayQuery` gives its contract.
#ifdef _WIN32
__declspec(dllexport)
#else
__attribute__((visibility("default")))
#endif
const void *hotbay_plugin_query(HotbayBytes name, uint64_t *size);

// Borrows a C string.
static inline HotbayBytes hotbay_text(const char *text) {
    HotbayBytes bytes = {(const uint8_t *)text, strlen(text)};
    return bytes;
}

// Whether `bytes` spell the C string `text`.
static inline int hotbay_is(HotbayBytes bytes, const char *text) {
    return bytes.len == strlen(text) && (bytes.len == 0 || !memcmp(bytes.ptr, text, bytes.len));
}

// Reports a failure and returns its status, as in `return hotbay_fail(error, ...)`.
static inline HotbayStatus hotbay_fail(HotbayErrorSink error, HotbayStatus status, const char *code,
                                       const char *message, const char *help) {
    error.report(error.context, hotbay_text(code), hotbay_text(message), hotbay_text(help));
    return status;
}

#ifdef __cplusplus
}
#endif

// Without `retain`, a link with `--gc-sections` drops the manifest. GCC has it from version 11.
#if defined(__has_attribute) && defined(__ELF__)
#if __has_attribute(retain)
#define HOTBAY_KEEP_ used, retain
#endif
#endif
#ifndef HOTBAY_KEEP_
#define HOTBAY_KEEP_ used
#endif

// Makes a string literal of JSON that is written without quoting: `HOTBAY_JSON({"abi": 1})`.
// Macros in it are not expanded, so `true` stays `true`.
#define HOTBAY_JSON(...) #__VA_ARGS__

// Embeds the manifest, a string literal. Use it once, at file scope, with GCC or Clang.
// Compile C++ with GCC's `-fno-gnu-unique`, and export only the entry point. Otherwise builds share
// their statics, and cannot be unloaded.
#define HOTBAY_MANIFEST(json) \
    __attribute__((HOTBAY_KEEP_, section(HOTBAY_MANIFEST_SECTION))) \
    static const char hotbay_manifest[] = json

#endif // HOTBAY_H
