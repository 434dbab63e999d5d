/* The least that a plugin can be: one device with memory, and no optional interface.
   It declares the ABI for itself, so it also shows that the ABI has not moved.
   A test defines MANIFEST, and may define the other macros below. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef CONSTRUCTOR
#define CONSTRUCTOR
#endif
#ifndef ANSWER
#define ANSWER 0
#endif
#ifndef EXTRA_TABLE_BYTES
#define EXTRA_TABLE_BYTES 0
#endif
#ifndef LAST_ENTRY
#define LAST_ENTRY done
#endif

typedef uint64_t u64;
typedef uint32_t Status;
typedef struct { const char *ptr; u64 len; } Bytes;
typedef struct { void *context; void (*write)(void *, Bytes); } JsonSink;
typedef struct { void *context, *function; } Pair;
typedef struct { char *buffer; u64 offset; } Place;

int sibling_answer(void);

__attribute__((used, section(".hotbay"))) static const char manifest[] = MANIFEST;
__attribute__((constructor)) static void construct(void) { CONSTRUCTOR; }

static Status done(void) { return 0; }
static Status unsupported(void) { return 2; }
static Status create(Pair host, const void **out) { *out = manifest; return 0; }
static Status handle(void *self, u64 from, u64 *out) { *out = 1; return 0; }
static Status release(void *self, char *buffer) { free(buffer); return 0; }

static Status list(void *self, JsonSink sink) {
    static const char json[] =
        "[{\"handle\": 9, \"ordinal\": 0, \"stable_id\": \"fixture-0\", \"kind\": \"cpu\","
        " \"name\": \"plain \\u001b[31m C\", \"from-the-future\": true}]";
    sink.write(sink.context, (Bytes){json, 20});
    sink.write(sink.context, (Bytes){json + 20, sizeof json - 21});
    return 0;
}

static Status alloc(void *self, u64 device, u64 size, uint32_t kind, u64 flags, char **out) {
    return (*out = calloc(size, 1)) ? 0 : 3;
}

static Status upload(void *self, u64 stream, Bytes from, Place to) {
    memcpy(to.buffer + to.offset, from.ptr, from.len);
    return 0;
}

static Status download(void *self, u64 stream, Place from, char *to, u64 size) {
    memcpy(to, from.buffer + from.offset, size);
    return 0;
}

static Status copy(void *self, u64 stream, Place from, Place to, u64 size) {
    return download(self, stream, from, to.buffer + to.offset, size);
}

/* As in the Rust fixture, a fill of u64 with 0 gives this build's answer. */
static Status fill(void *self, u64 stream, Place to, Bytes pattern, u64 count) {
    const u64 zero = 0, answer = ANSWER;
    if (pattern.len == 8 && !memcmp(pattern.ptr, &zero, 8))
        pattern.ptr = (const char *)&answer;
    for (u64 n = 0; n < count; n++)
        memcpy(to.buffer + to.offset + n * pattern.len, pattern.ptr, pattern.len);
    return 0;
}

static void *const lifecycle[] = {create, done, done, done, done, unsupported, done, done, done, done};
static void *const device[] = {
    list, unsupported, alloc, release, unsupported, upload, download, copy, fill,
    handle, done, done, done, handle, done, unsupported, LAST_ENTRY,
};

static int is(Bytes name, const char *text) {
    return name.len == strlen(text) && !memcmp(name.ptr, text, name.len);
}

const void *hotbay_plugin_query(Bytes name, u64 *size) {
    if (is(name, "hotbay.lifecycle/1") || is(name, "acme.telepathy/7"))
        return *size = sizeof lifecycle, lifecycle;
    if (is(name, "hotbay.device/1"))
        return *size = sizeof device + EXTRA_TABLE_BYTES, device;
    return NULL;
}
