//! Faults in claims, the lifecycle, memory, streams, threads and handover.

use hotbay_test_support::Site;

use super::{FILL, assert_caught, caught};
use crate::builds::{Findings, Patch, c_backend, compile, scaffold};

/// Each is a test: the check that must fail, words of its message, and the scaffold's patches.
macro_rules! faults {
    ($($test:ident: $name:literal, $words:literal, [$($old:expr => $new:expr),+];)*) => {$(
        #[test]
        fn $test() {
            caught($name, $words, &[$(($old, &$new)),+]);
        }
    )*};
}

const TYPES: &str = "#include \"hotbay.h\"";
const STATE: &str = "    uint64_t max_buffer_bytes;";
const CLAIMS: &str = r#""ops": ["add"]"#;
const CALLOC: &str = "uint8_t *bytes = calloc(1, size);";
const COPY: &str = "memcpy(at(to), at(from), size);";
const OWNED: &str = "if (buffer->owned) free(buffer->bytes);";
const COMMIT: &str = "buffer_of(buffers[i])->owned = owned;";

/// The start of the scaffold's function with this name, up to its opening brace.
fn head(name: &str) -> String {
    let source = include_str!("../../../host/src/cli/new/c/backend.c");
    let rest = &source[source.find(&format!("static HotbayStatus {name}(")).unwrap()..];
    rest[..=rest.find('{').unwrap()].to_owned()
}

/// [`head`], followed by `code`.
fn first(name: &str, code: &str) -> String {
    head(name) + code
}

faults! {
    an_op_that_is_claimed_and_absent: "devices/claims", "claims mul",
        [CLAIMS => r#""ops": ["add", "mul"]"#];
    a_type_that_is_claimed_and_unused: "devices/claims", "claims f64",
        [r#"["f32"]"# => r#"["f32", "f64"]"#];
    a_device_that_claims_more_than_its_manifest: "devices/within-manifest", "atomics",
        [r#"CAPABILITIES "}]""# => r#""{\"atomics\": true}}]""#];
    metrics_that_are_not_numbers: "devices/metrics", "does not fit",
        [": %llu}" => r#": \"%llu\"}"#];
    more_free_memory_than_there_is: "devices/free-memory", "2048 bytes are free", [
        r#""kind": "other","# => r#""kind": "other", "total_memory": 1024,"#,
        &head("free_memory") => first("free_memory", "*out = 2048; return HOTBAY_STATUS_OK;")
    ];
    a_refused_config_that_is_half_applied: "lifecycle/reconfigure", "out of memory",
        [&head("reconfigure") => first("reconfigure", "((Backend *)instance)->max_buffer_bytes = 0;")];
    pinned_memory_that_is_only_claimed: "memory/pinned", "unsupported",
        [CLAIMS => r#""ops": ["add"], "pinned_memory": true"#];
    profiling_that_is_only_claimed: "streams/elapsed", "unsupported",
        [CLAIMS => r#""ops": ["add"], "profiling": true"#];

    a_backend_that_starts_only_once: "lifecycle/restart", "after a stop", [
        STATE => "uint64_t max_buffer_bytes, starts;",
        &head("start") => first("start", "if (((Backend *)instance)->starts++) return unsupported(error, \"\");")
    ];
    a_destructor_that_assumes_initialization: "lifecycle/created", "SIGSEGV", [
        STATE => "uint64_t max_buffer_bytes; int *driver;",
        &head("initialize") => first("initialize", "static int driver; ((Backend *)instance)->driver = &driver;"),
        &head("destroy") => first("destroy", "*((Backend *)instance)->driver = 0;")
    ];
    state_in_a_static: "lifecycle/two-instances", "after another instance ended", [
        TYPES => format!("{TYPES}\nstatic int is_open;"),
        &head("start") => first("start", "is_open = 1;"),
        &head("stop") => first("stop", "is_open = 0;"),
        CALLOC => "uint8_t *bytes = is_open ? calloc(1, size) : NULL;"
    ];

    large_allocations_that_are_not_zeroed: "memory/zeroed", "not 0x00",
        [CALLOC => "uint8_t *bytes = size == 4096 ? malloc(size) : calloc(1, size);"];
    a_copy_in_whole_words: "memory/copy", "past the end",
        [COPY => "memcpy(at(to), at(from), (size + 3) & ~3);"];
    a_fill_with_half_of_a_wide_pattern: "memory/fill", "a pattern of 8 bytes",
        ["pattern.ptr, pattern.len);" => "pattern.ptr, pattern.len > 4 ? 4 : pattern.len);"];
    an_upload_that_ignores_its_offset: "memory/upload", "before an array",
        ["if (from.len) memcpy" => "to.offset = 0; memcpy"];
    a_download_in_whole_words: "memory/download", "wrote more than",
        ["memcpy(to, at(from), size);" => "memcpy(to, at(from), (size + 3) & ~3);"];

    an_ignored_allocation_flag: "arguments/alloc-flag", "answered \"ok\"",
        ["flags & ~(uint64_t)HOTBAY_ALLOC_ZEROED" => "0"];
    an_ignored_op_flag: "arguments/op-flag", "answered \"ok\"", ["add->flags == 0 && " => ""];
    an_ignored_descriptor_size: "arguments/op-size", "answered \"ok\"",
        [" || size != sizeof *add" => ""];
    a_size_of_32_bits: "arguments/too-large", "answered \"ok\"",
        [&head("alloc") => first("alloc", "size = (uint32_t)size;")];
    a_failure_that_is_not_reported: "arguments/too-large", "reported 0 errors",
        ["max_buffer_bytes) return out_of_memory(error);" => "max_buffer_bytes) return HOTBAY_STATUS_OUT_OF_MEMORY;"];

    a_stream_that_belongs_to_one_thread: "threads/moved", "on another thread", [
        TYPES => format!("{TYPES}\nstatic _Thread_local int has_context;"),
        &head("stream_create") => first("stream_create", "has_context = 1;"),
        FILL => format!("if (!has_context) return unsupported(error, \"no context\"); {FILL}")
    ];
    one_staging_area_for_all_streams: "threads/at-once", "", [
        TYPES => format!("{TYPES}\n#include <sched.h>\nstatic char staging[1 << 16];"),
        COPY => "memcpy(staging, at(from), size); sched_yield(); memcpy(at(to), staging, size);"
    ];

    a_borrower_that_frees: "handover/back-out", "", ["from->size, .owned = 0" => "from->size, .owned = 1"];
    an_old_owner_that_still_frees: "handover/commit", "", [COMMIT => "buffer_of(buffers[i])->owned = 1;"];
    memory_adopted_from_any_allocator: "handover/unknown-deallocator", "answered \"ok\"",
        ["!hotbay_is(from->deallocator, DEALLOCATOR) || " => ""];
    a_new_owner_that_never_frees: "leaks/handover", " behind", [COMMIT => "buffer_of(buffers[i])->owned = 0;"];

    buffers_that_are_never_freed: "leaks/buffers", " behind", [OWNED => ""];
    a_few_bytes_for_each_event: "leaks/events", "bytes of heap",
        [&head("event_record") => first("event_record", "void *volatile lost = malloc(8);")];
    a_file_for_each_instance: "leaks/instances", "1 open files", [
        TYPES => format!("{TYPES}\n#include <fcntl.h>"),
        &head("start") => first("start", "open(\"/dev/null\", O_RDONLY);")
    ];

    a_stable_id_that_changes: "swap/under-traffic", "missing-capability", [
        &head("list") => first("list", r#"
            char json[200];
            snprintf(json, sizeof json, "[{\"handle\": 1, \"ordinal\": 0, \"name\": \"\", "
                     "\"kind\": \"other\", \"stable_id\": \"%p\"}]", instance);
            sink.write(sink.context, hotbay_text(json));
            return HOTBAY_STATUS_OK;"#)
    ];
}

#[test]
fn code_that_the_loader_cannot_unmap() {
    let site = Site::new();
    let plugin = compile(&scaffold(&site, "acme", "c"), &["-Wl,-z,nodelete"]);
    assert_caught(&site, &plugin, "unload/unmapped", "stays mapped");
}

#[test]
fn a_thread_local_destructor_that_outlives_the_code() {
    let site = Site::new();
    let key = format!("{TYPES}\n#include <pthread.h>\nstatic void gone(void *value) {{}}");
    let set =
        "pthread_key_t key; pthread_key_create(&key, gone); pthread_setspecific(key, instance);";
    // Only a program's own thread sets it, so the host's start-up leaves none behind.
    let upload = first("upload", &format!("if (from.len == 1) {{ {set} }}"));
    let plugin = c_backend(&site, &[(TYPES, &key), (&head("upload"), &upload)]);
    assert_caught(&site, &plugin, "unload/unmapped", "SIGSEGV");
}

/// A backend whose streams hold their last copy back until one of `flushers` is called.
fn lazy(site: &Site, flushers: &[&str]) -> std::path::PathBuf {
    let queue = format!(
        "{TYPES}
        typedef struct {{ void *to, *from; uint64_t size; }} Held;
        static void flush(HotbayStream stream) {{
            Held *held = (Held *)stream;
            if (held->size) memcpy(held->to, held->from, held->size);
            held->size = 0;
        }}
        static HotbayStatus sync_stream(void *instance, uint64_t stream, uint64_t timeout, HotbayErrorSink error) {{
            return flush(stream), HOTBAY_STATUS_OK;
        }}"
    );
    let create = first(
        "stream_create",
        "*out = (uintptr_t)calloc(1, sizeof(Held)); return HOTBAY_STATUS_OK;",
    );
    let mut patches = vec![(head("stream_create"), create)];
    patches.extend(flushers.iter().map(|name| (head(name), first(name, "flush(stream);"))));
    let mut patches: Vec<Patch> = patches.iter().map(|(old, new)| (&**old, &**new)).collect();
    patches.extend([
        (TYPES, &*queue),
        (COPY, "flush(stream); *(Held *)stream = (Held){at(to), at(from), size};"),
        (".stream_wait = wait_for", ".stream_wait = sync_stream"),
    ]);
    c_backend(site, &patches)
}

#[test]
fn work_that_overtakes_queued_work() {
    let site = Site::new();
    let in_order = lazy(&site, &["fill", "event_record", "run"]);
    Findings::of(&site, &in_order, &["--only", "streams"])
        .pass(&["streams/order", "streams/event"]);
    assert_caught(&site, &lazy(&site, &["event_record", "run"]), "streams/order", "byte");
}

#[test]
fn an_event_that_happens_too_early() {
    let site = Site::new();
    let findings = Findings::of(&site, &lazy(&site, &["fill", "run"]), &["--only", "streams"]);
    assert_eq!(findings.named("failed"), ["streams/event", "streams/wait-for-event"]);
}
