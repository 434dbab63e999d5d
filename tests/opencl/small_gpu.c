// An ICD loader that shows the real one's devices as small GPUs: at 0000:3b:00.0, with no f64, and
// with 64 work-items in a group. They give no time for a marker. They are lost while the file
// `lost` is in the folder SMALL_GPU_SWITCHES, and launch no kernel while `crowded` is.
// It is linked to the real loader, which serves every other call.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef int32_t Query(void *object, uint32_t name, size_t room, void *out, size_t *size);

#define ANSWER(value) \
    do { \
        if (size) *size = sizeof value; \
        if (out && room < sizeof value) return -30; /* CL_INVALID_VALUE */ \
        if (out) memcpy(out, &value, sizeof value); \
        return 0; \
    } while (0)

int32_t clGetDeviceInfo(void *device, uint32_t name, size_t room, void *out, size_t *size) {
    static const uint64_t gpu = 4;
    static const size_t group = 64;
    static const char extensions[] = "cl_khr_pci_bus_info";
    static const uint32_t place[] = {0, 0x3b, 0, 0};
    switch (name) {
    case 0x1000: ANSWER(gpu);        // CL_DEVICE_TYPE
    case 0x1004: ANSWER(group);      // CL_DEVICE_MAX_WORK_GROUP_SIZE
    case 0x1030: ANSWER(extensions); // CL_DEVICE_EXTENSIONS
    case 0x410f: ANSWER(place);      // CL_DEVICE_PCI_BUS_INFO_KHR
    }
    return ((Query *)dlsym(RTLD_NEXT, "clGetDeviceInfo"))(device, name, room, out, size);
}

int32_t clGetEventProfilingInfo(void *event, uint32_t name, size_t room, void *out, size_t *size) {
    uint32_t type = 0;
    ((Query *)dlsym(RTLD_NEXT, "clGetEventInfo"))(event, 0x11d1, sizeof type, &type, NULL);
    if (type == 0x11fe) // CL_COMMAND_MARKER
        return -7;      // CL_PROFILING_INFO_NOT_AVAILABLE
    return ((Query *)dlsym(RTLD_NEXT, "clGetEventProfilingInfo"))(event, name, room, out, size);
}

static int is_on(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("SMALL_GPU_SWITCHES"), name);
    return access(path, F_OK) == 0;
}

// Each of these has nine parameters, and none is wider than a pointer.
typedef int32_t Enqueue(void *, void *, void *, void *, void *, void *, void *, void *, void *);
#define FAIL_IF(function, condition) \
    int32_t function(void *a, void *b, void *c, void *d, void *e, void *f, void *g, void *h, void *i) { \
        if (condition) return -5; /* CL_OUT_OF_RESOURCES */ \
        return ((Enqueue *)dlsym(RTLD_NEXT, #function))(a, b, c, d, e, f, g, h, i); \
    }

FAIL_IF(clEnqueueNDRangeKernel, is_on("lost") || is_on("crowded"))
FAIL_IF(clEnqueueFillBuffer, is_on("lost"))
FAIL_IF(clEnqueueCopyBuffer, is_on("lost"))
FAIL_IF(clEnqueueReadBuffer, is_on("lost"))
FAIL_IF(clEnqueueWriteBuffer, is_on("lost"))
