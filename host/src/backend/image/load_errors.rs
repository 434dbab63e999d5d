//! What the words of glibc's loader mean for an operator. The loader gives nothing but words.

use std::path::Path;

use crate::error::{Code, Error};

/// Words in the loader's message, and the code, the cause and the cure that they stand for. The
/// first row that matches counts.
const CAUSES: [(&str, Code, &str, &str); 14] = [
    (
        "Permission denied",
        Code::MISSING_DEPENDENCY,
        "this user may not read a library that it needs",
        "let this user read that file, and the folders above it",
    ),
    (
        "Too many open files",
        Code::UNAVAILABLE,
        "the process has no descriptor left",
        "raise the limit on open files",
    ),
    (
        "version `GLIBC_",
        Code::MISSING_DEPENDENCY,
        "it was built for a newer C library than this system has",
        "build it on a system that is as old as this one",
    ),
    ("version `GLIBCXX_", Code::MISSING_DEPENDENCY, NEWER_CXX, OLDER_COMPILER),
    ("version `CXXABI_", Code::MISSING_DEPENDENCY, NEWER_CXX, OLDER_COMPILER),
    (
        "version `",
        Code::MISSING_DEPENDENCY,
        "it needs another version of a library",
        "install the version that the plugin was built for",
    ),
    (
        "undefined symbol",
        Code::MISSING_DEPENDENCY,
        "none of its libraries has a name that it uses",
        "install the versions that it was built for, or link it with -Wl,-z,defs to see what is missing",
    ),
    (
        "static TLS block",
        Code::MISSING_DEPENDENCY,
        "the process has too little room for thread-local data of the initial-exec kind",
        "raise GLIBC_TUNABLES=glibc.rtld.optional_static_tls, or build with -ftls-model=global-dynamic",
    ),
    (
        "executable stack",
        Code::NOT_A_PLUGIN,
        "it needs an executable stack",
        "link it with -Wl,-z,noexecstack",
    ),
    (
        "cannot be dlopen()ed",
        Code::NOT_A_PLUGIN,
        "a running program may not load it",
        "link it without -z nodlopen",
    ),
    (
        "cannot dynamically load",
        Code::NOT_A_PLUGIN,
        "a program stands in the place of a shared library",
        "link it with -shared",
    ),
    (
        "ISA level",
        Code::WRONG_ARCHITECTURE,
        "it is built for a newer processor",
        "use a build for this processor",
    ),
    ("invalid ELF header", Code::MISSING_DEPENDENCY, NO_LIBRARY, COPY_AGAIN),
    ("file too short", Code::MISSING_DEPENDENCY, NO_LIBRARY, COPY_AGAIN),
];

const NEWER_CXX: &str = "it was built for a newer C++ library than this process has";
const OLDER_COMPILER: &str = "build it with an older compiler, or with -static-libstdc++";
const NO_LIBRARY: &str = "a file with the name of a library that it needs is no library";
const COPY_AGAIN: &str = "copy that library again; a link may have been saved as text";

/// `text` is what the loader said about the plugin's `copy`.
pub(super) fn explain(text: &str, copy: &Path) -> Error {
    let text = text.replace(&format!("{}: ", copy.display()), "");
    let text = text.split(" (required by").next().unwrap_or_default();
    if let Some((_, code, cause, cure)) = CAUSES.into_iter().find(|row| text.contains(row.0)) {
        return Error::new(code, format!("{cause}: {text}"), cure);
    }
    if let Some((library, _)) = text.split_once(": cannot open shared object file: No such") {
        let help = "put it beside the plugin and link that with -Wl,-rpath,'$ORIGIN', put both in \
                    a bundle, or add its folder to LD_LIBRARY_PATH";
        let message = format!("it needs {library}, which was not found");
        return Error::new(Code::MISSING_DEPENDENCY, message, help);
    }
    if text.contains("failed to map segment") {
        let help = "have `staging_dir` and the folders of its libraries allow execution, and check \
                    the limit on address space";
        return Error::new(Code::STAGING_FAILED, text, help);
    }
    let help = "check the plugin and the libraries that it needs with `ldd`";
    Error::new(Code::MISSING_DEPENDENCY, format!("it cannot be loaded: {text}"), help)
}
