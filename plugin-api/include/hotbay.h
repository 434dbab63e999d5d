// Generated from the Rust definitions by plugin-api/header/generate. Do not edit.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
// The C ABI between the host and a plugin: types and constants, no logic.
//
// A plugin carries a JSON manifest in a section named `.hotbay` and exports one function,
// `hotbay_plugin_query`, which hands out tables of functions by name. A published table never
// changes; the ABI grows by new names. `hotbay.lifecycle/1` and `hotbay.device/1` are required.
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
// Those six run one at a time, with no other call on the instance in progress.
typedef struct HotbayLifecycleTable {
    // Makes an instance, without touching a driver or a device.
    HotbayStatus (*create)(HotbayHost host, HotbayInstance *out, HotbayErrorSink error);
    // Says what stands against `config` on this machine. The config is JSON that matches the
    // manifest's schema, with defaults filled in.
    //
    // Writes nothing, or an array of `{"severity": "error" or "warning", "code", "message",
    // "help"}`. State: loaded.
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
    // Writes an array of device facts, best device first, each with its `handle` added.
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
    // "type", "role"}], "reduction"}`.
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
    // The function that releases it, which outlives both plugins: `free`, `munmap`, `cuMemFree`.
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
// Compile C++ with GCC's `-fno-gnu-unique`, or the plugin cannot be unloaded.
#define HOTBAY_MANIFEST(json) \
    __attribute__((HOTBAY_KEEP_, section(HOTBAY_MANIFEST_SECTION))) \
    static const char hotbay_manifest[] = json

#endif // HOTBAY_H
