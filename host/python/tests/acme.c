// The tests' op plugin. A test gives it VERSION, and may give it a statement to run BEFORE it scales.

#include <stdio.h>
#include <unistd.h>

#include "hotbay_op.h"

#ifndef BEFORE
#define BEFORE
#endif

// Tells the test that a call has reached the switch in `file`, and waits until the switch is off.
#define HANG_WHILE(file) \
    if (access(file, F_OK) == 0) { \
        fclose(fopen(file ".reached", "a")); \
        while (access(file, F_OK) == 0) usleep(1000); \
    }

HOTBAY_MANIFEST("{\"version\": \"" VERSION "\"," HOTBAY_JSON(
    "abi": 1, "id": "acme", "op_memory": "host",
    "named_ops": [{
        "name": "acme.scale/1",
        "operands": [
            {"name": "x", "role": "input", "type": "f32", "shape": ["n"]},
            {"name": "out", "role": "output", "type": "f32", "shape": ["n"]}
        ],
        "attributes": {"properties": {"factor": {"type": "number", "default": 2}}},
        "examples": [{"given": {"x": [1, -2]}, "expected": {"out": [2, -4]}}]
    }, {
        "name": "acme.inspect/1",
        "description": "out is the address of x, its stride, and the minor version of this build",
        "nondeterministic": true,
        "operands": [
            {"name": "x", "role": "input", "type": "f32", "shape": ["n"]},
            {"name": "out", "role": "output", "type": "i64", "shape": [3]}
        ],
        "examples": [{"given": {"x": [1]}, "expected": {"out": [0, 0, 0]}}]
    }, {
        "name": "acme.tally/1",
        "description": "total += weight * x, and pairs holds the sums of each two neighbours in x",
        "operands": [
            {"name": "x", "role": "input", "type": "f32", "shape": ["n"]},
            {"name": "total", "role": "in-out", "type": "f32", "shape": ["n"]},
            {"name": "pairs", "role": "output", "type": "f32", "shape": ["n / 2"]}
        ],
        "scalars": [{"name": "weight", "type": "f64"}],
        "examples": [{
            "given": {"x": [1, 2], "total": [1, 1], "weight": 2},
            "expected": {"total": [3, 5], "pairs": [3]}
        }]
    }]) "}");

#define AT(type, operand, i) ((type *)call->operands[operand].data)[(i) * call->operands[operand].strides[0]]

static HotbayStatus run(const HotbayOp *op, const HotbayCall *call, HotbayErrorSink error) {
    int64_t n = call->operands[0].shape[0];
    if (hotbay_is(op->name, "acme.scale/1")) {
        float factor = hotbay_attribute(op, "factor");
        BEFORE;
        for (int64_t i = 0; i < n; i++) AT(float, 1, i) = factor * AT(float, 0, i);
    } else if (hotbay_is(op->name, "acme.inspect/1")) {
        AT(int64_t, 1, 0) = (intptr_t)call->operands[0].data;
        AT(int64_t, 1, 1) = call->operands[0].strides[0];
        AT(int64_t, 1, 2) = atoi(VERSION + 2);
    } else {
        for (int64_t i = 0; i < n; i++) AT(float, 1, i) += call->scalars[0].real * AT(float, 0, i);
        for (int64_t i = 0; i < n / 2; i++) AT(float, 2, i) = AT(float, 0, 2 * i) + AT(float, 0, 2 * i + 1);
    }
    return HOTBAY_STATUS_OK;
}

HOTBAY_OP_PLUGIN(run, NULL)
