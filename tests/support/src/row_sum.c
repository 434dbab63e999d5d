// An op plugin for tests: `test.row_sum/1` sets out[i] to `scale` times the sum of row i of x.
//
// A test gives it MANIFEST, and may give it statements to run BEFORE and AFTER the work, in place of
// the STORE of one result, and when a PLAN is made.

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef BEFORE
#define BEFORE
#endif
#ifndef AFTER
#define AFTER
#endif
#ifndef STORE
#define STORE out[i * step] = scale * sums[i]
#endif

#define EXISTS(file) (access(file, F_OK) == 0)
#define FAIL(status) return hotbay_fail(error, HOTBAY_STATUS_##status, "", "the test says so", "")

// Tells the test that a call has reached the switch in `file`, and waits until the switch is off.
#define HANG_WHILE(file) \
    if (EXISTS(file)) { \
        FILE *reached = fopen(file ".reached", "a"); \
        fputc('.', reached), fclose(reached); \
        while (EXISTS(file)) usleep(1000); \
    }

// The header allocates only when it makes a plan.
#ifdef PLAN
#define malloc(size) (__extension__({ double scale = hotbay_attribute(request, "scale"); PLAN; malloc(size); }))
#endif

#include "hotbay_op.h"

HOTBAY_MANIFEST(MANIFEST);

static uint64_t workspace(const HotbayOp *op, const HotbayCall *call) {
    return call->operands[0].shape[0] * sizeof(double);
}

static HotbayStatus row_sum(const HotbayOp *op, const HotbayCall *call, HotbayErrorSink error) {
    const HotbayTensor *operands = call->operands;
    float *x = operands[0].data, *out = operands[1].data, scale = hotbay_attribute(op, "scale");
    int64_t m = operands[0].shape[0], k = operands[0].shape[1], step = operands[1].strides[0];
    int64_t row = operands[0].strides[0], column = operands[0].strides[1];
    double *sums = call->workspace;
    BEFORE;
    for (int64_t i = 0; i < m; i++) {
        sums[i] = 0;
        for (int64_t j = 0; j < k; j++) sums[i] += x[i * row + j * column];
    }
    for (int64_t i = 0; i < m; i++) STORE;
    AFTER;
    return HOTBAY_STATUS_OK;
}

HOTBAY_OP_PLUGIN(row_sum, workspace)
