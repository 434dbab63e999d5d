// Provides for the host's memory the op that tests/cuda/rig/scale.c provides for CUDA's.

#include "hotbay_op.h"

HOTBAY_MANIFEST(HOTBAY_JSON({
    "abi": 1, "id": "twin", "version": "1.0.0", "op_memory": "host",
    "named_ops": [{
        "name": "test.scale/1",
        "operands": [
            {"name": "x", "role": "input", "type": "f32", "shape": ["n"]},
            {"name": "out", "role": "output", "type": "f32", "shape": ["n"]}
        ],
        "scalars": [{"name": "factor", "type": "f64"}],
        "examples": [{"given": {"x": [1], "factor": 3}, "expected": {"out": [3]}}]
    }]}));

static HotbayStatus scale(const HotbayOp *op, const HotbayCall *call, HotbayErrorSink error) {
    const HotbayTensor *x = &call->operands[0], *out = &call->operands[1];
    for (int64_t i = 0; i < x->shape[0]; i++) {
        ((float *)out->data)[i * out->strides[0]] = call->scalars[0].real * ((float *)x->data)[i * x->strides[0]];
    }
    return HOTBAY_STATUS_OK;
}

HOTBAY_OP_PLUGIN(scale, NULL)
