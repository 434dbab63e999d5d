#include "hotbay_op.h"

// The host checks each call against this definition, before the function sees it.
HOTBAY_MANIFEST(HOTBAY_JSON({
  "abi": 1, "id": "acme", "version": "0.1.0", "op_memory": "host",
  "named_ops": [{
    "name": "acme.scale/1",
    "description": "out = factor * x",
    "operands": [
      {"name": "x", "role": "input", "type": "f32", "shape": ["n"]},
      {"name": "out", "role": "output", "type": "f32", "shape": ["n"]}
    ],
    "attributes": {
      "additionalProperties": false,
      "properties": {"factor": {"type": "number", "default": 2}}
    },
    "examples": [
      {"attributes": {"factor": 3}, "given": {"x": [1, -2, 0.5]}, "expected": {"out": [3, -6, 1.5]}}
    ]
  }]
}));

static HotbayStatus scale(const HotbayOp *op, const HotbayCall *call, HotbayErrorSink error) {
    const HotbayTensor *x = &call->operands[0], *out = &call->operands[1];
    const float *from = (const float *)x->data, factor = hotbay_attribute(op, "factor");
    float *to = (float *)out->data;
    for (int64_t i = 0; i < x->shape[0]; i++) {
        to[i * out->strides[0]] = factor * from[i * x->strides[0]];
    }
    return HOTBAY_STATUS_OK;
}

HOTBAY_OP_PLUGIN(scale, NULL)
