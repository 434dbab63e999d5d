//! Runs the system's C compiler, and keeps what it makes.

#[cfg_attr(unix, path = "compiler/unix.rs")]
#[cfg_attr(windows, path = "compiler/windows.rs")]
mod system;

use std::env::consts::{DLL_SUFFIX, EXE_SUFFIX};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hotbay_plugin_api::{Cache, Error, KernelSource, Result};
use libloading::Library;

use super::source;
use crate::Config;
use crate::device::Simd;

const INSTALL_HELP: &str =
    "install gcc or clang with the C library's development files, or set the backend's `compiler`";

/// Finds the compiler that the config names. The default, `cc`, stands for GCC or Clang where
/// nothing has that name, as is usual on Windows.
pub(crate) fn locate(name: &Path) -> Result<PathBuf> {
    let others: &[&str] = if name == Path::new("cc") { &["gcc", "clang"] } else { &[] };
    std::iter::once(name)
        .chain(others.iter().map(Path::new))
        .find_map(on_path)
        .ok_or_else(|| no_compiler(format!("the C compiler `{}` was not found", name.display())))
}

fn on_path(name: &Path) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    // An absolute name replaces the folder that it is joined to. A relative folder is never used.
    let folders = std::env::split_paths(&path).chain([PathBuf::new()]);
    let mut places = folders.flat_map(|folder| {
        let mut with_suffix = folder.join(name).into_os_string();
        with_suffix.push(EXE_SUFFIX);
        [with_suffix.into(), folder.join(name)]
    });
    places.find(|place: &PathBuf| place.is_absolute() && place.is_file())
}

fn no_compiler(reason: String) -> Error {
    Error::unsupported(format!("{reason}, so portable kernels are off"))
        .with_code("no-compiler")
        .with_help(INSTALL_HELP)
}

pub(crate) struct Compiler {
    program: PathBuf,
    /// Changes when the compiler is upgraded.
    stamp: String,
    /// They name the instruction set, so they key the cache by processor too.
    flags: Vec<&'static str>,
    math: String,
    debug: bool,
    /// Held open, so that it is not loaded anew for each kernel.
    vector_math: Option<Library>,
    cache: Option<Cache>,
    compiled: AtomicU64,
    cached: AtomicU64,
}

impl Compiler {
    /// A compiler that has been seen to work.
    pub(crate) fn new(config: &Config, simd: Simd) -> Result<Self> {
        let name =
            config.compiler.as_deref().ok_or_else(|| no_compiler("`compiler` is null".into()))?;
        let program = locate(name)?;
        let stamp = fs::metadata(&program).map(|file| (file.len(), file.modified().ok()));
        let vector_math = cfg!(all(target_os = "linux", target_arch = "x86_64"))
            // SAFETY: libmvec is part of glibc, and loading it has no side effect.
            .then(|| unsafe { Library::new("libmvec.so.1") }.ok())
            .flatten();
        let math = source::math(|name, arity| {
            let lanes = if name.ends_with('f') && name != "erf" { 4 } else { 2 };
            let symbol = format!("_ZGVbN{lanes}{}_{name}", "v".repeat(arity));
            // SAFETY: the symbol is only looked for, never used.
            vector_math
                .as_ref()
                .is_some_and(|all| unsafe { all.get::<*const ()>(symbol.as_bytes()) }.is_ok())
        });
        let cache = Cache::open(config.cache_dir.as_deref(), "cpu-kernels")
            .inspect_err(|error| tracing::warn!("kernels will not be cached: {error}"));
        let compiler = Self {
            stamp: format!("{} {:?}", program.display(), stamp.ok()),
            flags: [
                flags(simd, config.debug_kernels),
                system::flags(&program, vector_math.is_some()),
            ]
            .concat(),
            program,
            math,
            debug: config.debug_kernels,
            vector_math,
            cache: cache.ok(),
            compiled: AtomicU64::new(0),
            cached: AtomicU64::new(0),
        };
        if let Err(error) =
            compiler.build(&KernelSource::map("out = exp(out)").in_out::<f32>("out"))
        {
            let error = no_compiler(format!("`{}` does not work ({error})", name.display()));
            tracing::warn!("{error}");
            return Err(error);
        }
        Ok(compiler)
    }

    pub(crate) fn has_vector_math(&self) -> bool {
        self.vector_math.is_some()
    }

    /// Kernels compiled, and kernels found in the cache.
    pub(crate) fn counts(&self) -> (u64, u64) {
        (self.compiled.load(Relaxed), self.cached.load(Relaxed))
    }

    pub(super) fn build(&self, kernel: &KernelSource) -> Result<Library> {
        let text = source::whole_file(kernel, &self.math, self.debug)?;
        let flags = self.flags.join(" ");
        let key = [self.stamp.as_bytes(), flags.as_bytes(), text.as_bytes()];
        let from_cache = || {
            let cache = self.cache.as_ref()?;
            cache.get(&key).and_then(|_| open(&cache.path(&key)).ok())
        };
        if let Some(library) = from_cache() {
            self.cached.fetch_add(1, Relaxed);
            return Ok(library);
        }

        // A container's temporary folder is often read-only.
        let beside_cache = self.cache.as_ref().map(|cache| cache.path(&key).with_file_name(""));
        let scratch = tempfile::TempDir::with_prefix("hotbay-cc-")
            .or_else(|error| beside_cache.map_or(Err(error), tempfile::tempdir_in))
            .map_err(io_error)?;
        // A debugger needs the source to stay where it was compiled.
        let kept = self.cache.as_ref().filter(|_| self.debug).map(|cache| cache.path(&key));
        let c_file = kept.unwrap_or_else(|| scratch.path().join("source")).with_extension("c");
        let built = scratch.path().join(format!("built{DLL_SUFFIX}"));
        fs::write(&c_file, &text).map_err(io_error)?;
        // The body's lines are numbered as a file of this name, which the compiler then quotes.
        fs::write(scratch.path().join("kernel"), &kernel.code).map_err(io_error)?;
        self.run(scratch.path(), &c_file, &built)?;
        self.compiled.fetch_add(1, Relaxed);

        if let Some(cache) = &self.cache
            && let Err(error) = fs::read(&built).and_then(|bytes| cache.put(&key, &bytes))
        {
            tracing::warn!("a kernel was not cached: {error}");
        }
        from_cache().map_or_else(|| open(&built), Ok)
    }

    fn run(&self, scratch: &Path, c_file: &Path, built: &Path) -> Result<()> {
        let mut command = Command::new(&self.program);
        command.current_dir(scratch).env("TMPDIR", scratch).stdin(Stdio::null());
        command.arg(c_file).arg("-o").arg(built).args(&self.flags);
        // Ctrl-C is for the program to handle; it must not look like an error in the kernel.
        system::shield(&mut command);
        let output = command.output().map_err(io_error)?;
        if output.status.success() {
            return Ok(());
        }
        let log = String::from_utf8_lossy(&output.stderr);
        Err(Error::compile(
            format!("the kernel does not compile:\n{}", log.trim_end()),
            "the body is C, and sees its parameters, `i`, `row`, `col`, `cols` and the math functions",
        ))
    }
}

/// No `-ffast-math`: NaN, infinities and the order of sums keep their meaning.
fn flags(simd: Simd, debug: bool) -> Vec<&'static str> {
    let always = "-std=gnu11 -shared -pipe -fwrapv -fno-math-errno -fno-trapping-math \
                  -Werror=implicit-function-declaration -Werror=int-conversion";
    let level = match simd {
        _ if debug => "-O0 -g",
        Simd::Baseline => "-O3",
        Simd::Avx2 => "-O3 -mavx2 -mfma",
        Simd::Avx512 => {
            "-O3 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512"
        }
    };
    [always, level].into_iter().flat_map(str::split_whitespace).collect()
}

fn open(path: &Path) -> Result<Library> {
    // SAFETY: the file is whole and was built from our own text, which has no constructor.
    unsafe { Library::new(system::loadable(path)) }.map_err(|error| {
        Error::unavailable(format!("the compiled kernel cannot be loaded: {error}"))
            .with_help("set the backend's `cache_dir` to a folder that allows execution")
    })
}

fn io_error(error: std::io::Error) -> Error {
    Error::unavailable(format!("the C compiler could not be run: {error}"))
        .with_help("check that the temporary folder is writable and has room")
}
