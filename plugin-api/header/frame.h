// Generated from the Rust definitions by plugin-api/header/generate. Do not edit.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
@RULES@

#ifndef HOTBAY_H
#define HOTBAY_H

#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

@DEFINITIONS@

// The one function that a plugin defines and exports. `HotbayQuery` gives its contract.
#ifdef _WIN32
__declspec(dllexport)
#else
__attribute__((visibility("default")))
#endif
const void *hotbay_plugin_query(HotbayBytes name, uint64_t *size);

// Borrows a C string.
static inline HotbayBytes hotbay_text(const char *text) {
    HotbayBytes bytes = {(const uint8_t *)text, strlen(text)};
    return bytes;
}

// Whether `bytes` spell the C string `text`.
static inline int hotbay_is(HotbayBytes bytes, const char *text) {
    return bytes.len == strlen(text) && (bytes.len == 0 || !memcmp(bytes.ptr, text, bytes.len));
}

// Reports a failure and returns its status, as in `return hotbay_fail(error, ...)`.
static inline HotbayStatus hotbay_fail(HotbayErrorSink error, HotbayStatus status, const char *code,
                                       const char *message, const char *help) {
    error.report(error.context, hotbay_text(code), hotbay_text(message), hotbay_text(help));
    return status;
}

#ifdef __cplusplus
}
#endif

// Without `retain`, a link with `--gc-sections` drops the manifest. GCC has it from version 11.
#if defined(__has_attribute) && defined(__ELF__)
#if __has_attribute(retain)
#define HOTBAY_KEEP_ used, retain
#endif
#endif
#ifndef HOTBAY_KEEP_
#define HOTBAY_KEEP_ used
#endif

// Makes a string literal of JSON that is written without quoting: `HOTBAY_JSON({"abi": 1})`.
// Macros in it are not expanded, so `true` stays `true`.
#define HOTBAY_JSON(...) #__VA_ARGS__

// Embeds the manifest, a string literal. Use it once, at file scope, with GCC or Clang.
// Compile C++ with GCC's `-fno-gnu-unique`, and export only the entry point. Otherwise builds share
// their statics, and cannot be unloaded.
#define HOTBAY_MANIFEST(json) \
    __attribute__((HOTBAY_KEEP_, section(HOTBAY_MANIFEST_SECTION))) \
    static const char hotbay_manifest[] = json

#endif // HOTBAY_H
