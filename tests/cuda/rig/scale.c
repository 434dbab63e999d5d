// An op plugin for CUDA memory: `test.scale/1` sets out to `factor` times x, by way of its workspace.
//
// A test gives it DRIVER, the driver's file, and VERSION. A plan loads its kernel at its first call, when
// the device's context is current, and unloads it when it is released.

#include <dlfcn.h>
#include <pthread.h>

#include "hotbay_op.h"

#ifndef MULTIPLY
#define MULTIPLY "mul.f32 %f0, %f0, %f1;"
#endif

HOTBAY_MANIFEST("{\"version\": \"" VERSION "\"," HOTBAY_JSON(
    "abi": 1, "id": "scale", "op_memory": "cuda",
    "named_ops": [{
        "name": "test.scale/1",
        "operands": [
            {"name": "x", "role": "input", "type": "f32", "shape": ["n"]},
            {"name": "out", "role": "output", "type": "f32", "shape": ["n"]}
        ],
        "scalars": [{"name": "factor", "type": "f64"}],
        "examples": [{"given": {"x": [1, 2], "factor": 3}, "expected": {"out": [3, 6]}}]
    }]) "}");

static const char KERNEL[] =
    ".version 7.0\n.target sm_50\n.address_size 64\n"
    ".visible .entry scale(.param .u64 from, .param .u64 to, .param .u32 from_step, .param .u32 to_step,"
    "                      .param .f32 factor) {"
    "  .reg .b32 %r<3>; .reg .b64 %rd<3>; .reg .f32 %f<2>;"
    "  mov.u32 %r0, %ctaid.x; ld.param.f32 %f1, [factor];"
    "  ld.param.u64 %rd0, [from]; ld.param.u32 %r1, [from_step]; cvta.to.global.u64 %rd0, %rd0;"
    "  mul.wide.u32 %rd1, %r0, %r1; add.s64 %rd2, %rd0, %rd1; ld.global.f32 %f0, [%rd2];" MULTIPLY
    "  ld.param.u64 %rd0, [to]; ld.param.u32 %r2, [to_step]; cvta.to.global.u64 %rd0, %rd0;"
    "  mul.wide.u32 %rd1, %r0, %r2; add.s64 %rd2, %rd0, %rd1; st.global.f32 [%rd2], %f0;"
    "  ret; }";

// Each of the driver's functions takes integers and pointers, and returns 0 for success.
#define CU(function, ...) ((int (*)())dlsym(dlopen(DRIVER, RTLD_NOW | RTLD_NODELETE), #function))(__VA_ARGS__)

typedef struct {
    pthread_mutex_t lock;
    void *context, *module, *function;
} Plan;

static HotbayStatus prepare(HotbayInstance instance, const HotbayPlanRequest *request, HotbayPlan *out,
                            HotbayErrorSink error) {
    Plan *plan = calloc(1, sizeof(Plan));
    pthread_mutex_init(&plan->lock, NULL);
    *out = (uintptr_t)plan;
    return HOTBAY_STATUS_OK;
}

static HotbayStatus workspace(HotbayInstance instance, HotbayPlan plan, const HotbayCall *call, uint64_t *out,
                              HotbayErrorSink error) {
    *out = call->operands[0].shape[0] * sizeof(float);
    return HOTBAY_STATUS_OK;
}

static int load(Plan *plan) {
    char log[256];
    int options[] = {5, 6};
    void *values[] = {log, (void *)sizeof log};
    pthread_mutex_lock(&plan->lock);
    int failed = !plan->function && (CU(cuCtxGetCurrent, &plan->context) ||
                                     CU(cuModuleLoadDataEx, &plan->module, KERNEL, 2, options, values) ||
                                     CU(cuModuleGetFunction, &plan->function, plan->module, "scale"));
    pthread_mutex_unlock(&plan->lock);
    return failed;
}

static int launch(Plan *plan, const HotbayCall *call, void *from, uint32_t from_step, void *to, uint32_t to_step,
                  float factor) {
    void *parameters[] = {&from, &to, &from_step, &to_step, &factor};
    unsigned blocks = call->operands[0].shape[0];
    return CU(cuLaunchKernel, plan->function, blocks, 1, 1, 1, 1, 1, 0, call->stream, parameters, NULL);
}

static HotbayStatus run(HotbayInstance instance, HotbayPlan handle, const HotbayCall *call, HotbayErrorSink error) {
    Plan *plan = (Plan *)(uintptr_t)handle;
    const HotbayTensor *x = &call->operands[0], *out = &call->operands[1];
    if (x->device.device_type != HOTBAY_TENSOR_CUDA || load(plan) ||
        launch(plan, call, x->data, 4 * x->strides[0], call->workspace, 4, call->scalars[0].real) ||
        launch(plan, call, call->workspace, 4, out->data, 4 * out->strides[0], 1) ||
        // A test asks for a failure that comes after the work is queued.
        call->scalars[0].real == -13) {
        return hotbay_fail(error, HOTBAY_STATUS_FAULT, "", "the driver refused a call", "");
    }
    return HOTBAY_STATUS_OK;
}

static HotbayStatus release(HotbayInstance instance, HotbayPlan handle, HotbayErrorSink error) {
    Plan *plan = (Plan *)(uintptr_t)handle;
    if (plan->module) {
        CU(cuCtxPushCurrent_v2, plan->context);
        CU(cuModuleUnload, plan->module);
        CU(cuCtxPopCurrent_v2, &plan->context);
    }
    free(plan);
    return HOTBAY_STATUS_OK;
}

const void *hotbay_plugin_query(HotbayBytes name, uint64_t *size) {
    static const HotbayCallTable table = {prepare, workspace, run, release};
    return hotbay_op_query(name, size, &table);
}
