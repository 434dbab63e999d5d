// An ICD loader that shows the real one's devices as small GPUs: at 0000:3b:00.0, with no f64, and
// with 64 work-items in a group. It is linked to the real one, which serves every other call.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

typedef int32_t Query(void *device, uint32_t name, size_t room, void *out, size_t *size);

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
