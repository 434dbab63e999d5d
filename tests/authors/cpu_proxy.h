// A plugin that passes every call to the real CPU plugin, at CPU_PLUGIN, but for those that
// `spoil` redirects. The file that includes this defines that function and the manifest.

#include <dlfcn.h>
#include <pthread.h>

#include "hotbay.h"

static HotbayLifecycleTable lifecycle;
static HotbayDeviceTable device, real_device;
static HotbayOpsTable ops, real_ops;
static HotbayKernelTable kernel, real_kernel;

static void spoil(void);

// The CPU plugin holds on to the services that this file was given.
static HotbayStatus stay(HotbayErrorSink error) {
    return hotbay_fail(error, HOTBAY_STATUS_UNSUPPORTED, "", "it is a proxy", "");
}

static void open_cpu(void) {
    HotbayQuery query = (HotbayQuery)dlsym(dlopen(CPU_PLUGIN, RTLD_NOW), HOTBAY_ENTRY_POINT);
    uint64_t size;
    lifecycle = *(const HotbayLifecycleTable *)query(hotbay_text(HOTBAY_LIFECYCLE_INTERFACE), &size);
    device = real_device = *(const HotbayDeviceTable *)query(hotbay_text(HOTBAY_DEVICE_INTERFACE), &size);
    ops = real_ops = *(const HotbayOpsTable *)query(hotbay_text(HOTBAY_OPS_INTERFACE), &size);
    kernel = real_kernel = *(const HotbayKernelTable *)query(hotbay_text(HOTBAY_KERNEL_INTERFACE), &size);
    lifecycle.can_unload = stay;
    spoil();
}

const void *hotbay_plugin_query(HotbayBytes name, uint64_t *size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_cpu);
    if (hotbay_is(name, HOTBAY_LIFECYCLE_INTERFACE)) return *size = sizeof lifecycle, &lifecycle;
    if (hotbay_is(name, HOTBAY_DEVICE_INTERFACE)) return *size = sizeof device, &device;
    if (hotbay_is(name, HOTBAY_OPS_INTERFACE)) return *size = sizeof ops, &ops;
    if (hotbay_is(name, HOTBAY_KERNEL_INTERFACE)) return *size = sizeof kernel, &kernel;
    return NULL;
}
