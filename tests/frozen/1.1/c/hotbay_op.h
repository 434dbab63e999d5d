// SPDX-License-Identifier: MIT OR Apache-2.0
//
// Makes an op plugin of a manifest and one function, in C or C++:
//
//     HOTBAY_MANIFEST(HOTBAY_JSON({"abi": 1, "op_memory": "host", "named_ops": [...], ...}));
//
//     static HotbayStatus scale(const HotbayOp *op, const HotbayCall *call, HotbayErrorSink error) {...}
//
//     HOTBAY_OP_PLUGIN(scale, NULL)
//
// The function has the contract of `run` in `HotbayCallTable`. A plugin that keeps state in its plans
// fills in that table itself, and passes it to `hotbay_op_query`. One that takes settings needs a
// lifecycle table of its own too.

#ifndef HOTBAY_OP_H
#define HOTBAY_OP_H

#include <stdlib.h>

#include "hotbay.h"

// The plan: a copy of the request, which lasts for as long as the program has the op.
typedef HotbayPlanRequest HotbayOp;

typedef HotbayStatus HotbayOpFunction(const HotbayOp *op, const HotbayCall *call, HotbayErrorSink error);
// Returns how many bytes of workspace a call needs.
typedef uint64_t HotbayWorkspaceFunction(const HotbayOp *op, const HotbayCall *call);

// The value of an attribute that is a number or a boolean, or 0 if there is none of that name.
static inline double hotbay_attribute(const HotbayOp *op, const char *name) {
    for (uint64_t i = 0; i < op->number_count; i++) {
        if (hotbay_is(op->numbers[i].name, name)) return op->numbers[i].value;
    }
    return 0;
}

// Exports the plugin. Use it once, at file scope. `workspace` is NULL if the op needs none.
#define HOTBAY_OP_PLUGIN(run, workspace) \
    static HotbayStatus hotbay_op_run_(HotbayInstance instance, HotbayPlan plan, const HotbayCall *call, \
                                       HotbayErrorSink error) { \
        HotbayOpFunction *function = run; \
        (void)instance; \
        return function((const HotbayOp *)(uintptr_t)plan, call, error); \
    } \
    static HotbayStatus hotbay_op_workspace_(HotbayInstance instance, HotbayPlan plan, \
                                             const HotbayCall *call, uint64_t *out, HotbayErrorSink error) { \
        HotbayWorkspaceFunction *function = workspace; \
        (void)instance, (void)error; \
        *out = function ? function((const HotbayOp *)(uintptr_t)plan, call) : 0; \
        return HOTBAY_STATUS_OK; \
    } \
    const void *hotbay_plugin_query(HotbayBytes name, uint64_t *size) { \
        static const HotbayCallTable table = {hotbay_op_prepare_, hotbay_op_workspace_, hotbay_op_run_, \
                                              hotbay_op_release_}; \
        return hotbay_op_query(name, size, &table); \
    }

// The rest serves that macro.

static inline HotbayBytes hotbay_op_copy_(HotbayBytes bytes, uint8_t **room) {
    HotbayBytes copy = {*room, bytes.len};
    if (bytes.len) memcpy(*room, bytes.ptr, bytes.len);
    *room += bytes.len;
    return copy;
}

// One allocation holds the request, its numbers, and then all their text.
static inline HotbayStatus hotbay_op_prepare_(HotbayInstance instance, const HotbayPlanRequest *request,
                                              HotbayPlan *out, HotbayErrorSink error) {
    uint64_t count = request->number_count, size = request->name.len + request->attributes.len;
    for (uint64_t i = 0; i < count; i++) size += sizeof(HotbayNumericAttribute) + request->numbers[i].name.len;
    HotbayOp *op = (HotbayOp *)malloc(sizeof(HotbayOp) + size);
    if (!op) return hotbay_fail(error, HOTBAY_STATUS_OUT_OF_MEMORY, "", "there is no memory for a plan", "");
    HotbayNumericAttribute *numbers = (HotbayNumericAttribute *)(op + 1);
    uint8_t *room = (uint8_t *)(numbers + count);
    *op = *request;
    op->name = hotbay_op_copy_(request->name, &room);
    op->attributes = hotbay_op_copy_(request->attributes, &room);
    op->numbers = numbers;
    for (uint64_t i = 0; i < count; i++) {
        numbers[i].name = hotbay_op_copy_(request->numbers[i].name, &room);
        numbers[i].value = request->numbers[i].value;
    }
    *out = (uintptr_t)op;
    return (void)instance, HOTBAY_STATUS_OK;
}

static inline HotbayStatus hotbay_op_release_(HotbayInstance instance, HotbayPlan plan, HotbayErrorSink error) {
    free((void *)(uintptr_t)plan);
    return (void)instance, (void)error, HOTBAY_STATUS_OK;
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define HOTBAY_OP_DONE_(name, ...) \
    static inline HotbayStatus hotbay_op_##name##_(__VA_ARGS__) { return HOTBAY_STATUS_OK; }

static inline HotbayStatus hotbay_op_create_(HotbayHost host, HotbayInstance *out, HotbayErrorSink error) {
    static char instance;
    *out = &instance;
    return HOTBAY_STATUS_OK;
}
HOTBAY_OP_DONE_(validate, HotbayInstance instance, HotbayBytes config, HotbayJsonSink out, HotbayErrorSink error)
HOTBAY_OP_DONE_(initialize, HotbayInstance instance, HotbayBytes config, HotbayCancel cancel, HotbayErrorSink error)
HOTBAY_OP_DONE_(step, HotbayInstance instance, HotbayCancel cancel, HotbayErrorSink error)
HOTBAY_OP_DONE_(reconfigure, HotbayInstance instance, HotbayBytes config, HotbayErrorSink error)
HOTBAY_OP_DONE_(health, HotbayInstance instance, HotbayDevice device, HotbayJsonSink out, HotbayErrorSink error)
HOTBAY_OP_DONE_(metrics, HotbayInstance instance, HotbayJsonSink out, HotbayErrorSink error)
HOTBAY_OP_DONE_(destroy, HotbayInstance instance, HotbayErrorSink error)
HOTBAY_OP_DONE_(can_unload, HotbayErrorSink error)

static inline HotbayStatus hotbay_op_list_(HotbayInstance instance, HotbayJsonSink out, HotbayErrorSink error) {
    out.write(out.context, hotbay_text("[]"));
    return HOTBAY_STATUS_OK;
}
#pragma GCC diagnostic pop

// No entry of a table may be null, but with no device listed, these are never called.
#define HOTBAY_OP_NEVER_(entry) (__typeof__(((HotbayDeviceTable *)0)->entry))(void (*)(void))abort

// The body of `hotbay_plugin_query`, for an op plugin that takes no settings and has this call table.
static inline const void *hotbay_op_query(HotbayBytes name, uint64_t *size, const HotbayCallTable *call) {
    static const HotbayLifecycleTable lifecycle = {
        hotbay_op_create_, hotbay_op_validate_, hotbay_op_initialize_, hotbay_op_step_, hotbay_op_step_,
        hotbay_op_reconfigure_, hotbay_op_health_, hotbay_op_metrics_, hotbay_op_destroy_,
        hotbay_op_can_unload_};
    static const HotbayDeviceTable device = {
        hotbay_op_list_, HOTBAY_OP_NEVER_(free_memory), HOTBAY_OP_NEVER_(alloc), HOTBAY_OP_NEVER_(free),
        HOTBAY_OP_NEVER_(host_address), HOTBAY_OP_NEVER_(upload), HOTBAY_OP_NEVER_(download),
        HOTBAY_OP_NEVER_(copy), HOTBAY_OP_NEVER_(fill), HOTBAY_OP_NEVER_(stream_create),
        HOTBAY_OP_NEVER_(stream_destroy), HOTBAY_OP_NEVER_(stream_wait), HOTBAY_OP_NEVER_(stream_wait_event),
        HOTBAY_OP_NEVER_(event_record), HOTBAY_OP_NEVER_(event_wait), HOTBAY_OP_NEVER_(event_elapsed),
        HOTBAY_OP_NEVER_(event_destroy)};
    if (hotbay_is(name, HOTBAY_LIFECYCLE_INTERFACE)) return *size = sizeof lifecycle, (const void *)&lifecycle;
    if (hotbay_is(name, HOTBAY_DEVICE_INTERFACE)) return *size = sizeof device, (const void *)&device;
    if (hotbay_is(name, HOTBAY_CALL_INTERFACE)) return *size = sizeof *call, (const void *)call;
    return NULL;
}

#endif // HOTBAY_OP_H
