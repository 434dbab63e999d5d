//! Runs the system's C compiler, and keeps what it makes.

#[cfg_attr(unix, path = "compiler/unix.rs")]
#[cfg_attr(windows, path = "compiler/windows.rs")]
mod system;

mod search;

use std::env::consts::DLL_SUFFIX;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use hotbay_plugin_api::{Cache, Error, ErrorKind, KernelSource, Result, places};
use libloading::Library;
use tempfile::TempDir;

pub(crate) use search::locate;

use super::source;
use crate::Config;
use crate::device::Simd;

const INSTALL_HELP: &str =
    "install gcc or clang with the C library's development files, or set the backend's `compiler`";

const BODY_HELP: &str =
    "the body is C, and sees its parameters, `i`, `row`, `col`, `cols` and the math functions";
/// The first compile, at the backend's start, has the limit divided by this. The backend can then
/// start without kernels before the host gives up on it.
const FIRST_LIMIT_DIVISOR: u32 = 3;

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
    /// How many milliseconds one compile may take.
    limit: AtomicU64,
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
            limit: AtomicU64::new(0),
            vector_math,
            cache: cache.ok(),
            compiled: AtomicU64::new(0),
            cached: AtomicU64::new(0),
        };
        compiler.set_limit(config.compile_limit() / FIRST_LIMIT_DIVISOR);
        if let Err(cause) =
            compiler.build(&KernelSource::map("out = exp(out)").in_out::<f32>("out"))
        {
            let mut error = no_compiler(format!("`{}` does not work ({cause})", name.display()));
            if cause.kind() == ErrorKind::Unavailable {
                error = error.with_help(cause.help());
            }
            tracing::warn!("{error}");
            return Err(error);
        }
        compiler.set_limit(config.compile_limit());
        Ok(compiler)
    }

    pub(crate) fn set_limit(&self, limit: Duration) {
        self.limit.store(limit.as_millis() as u64, Relaxed);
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

        let scratch = self.scratch()?;
        // A debugger needs the source to stay where it was compiled.
        let kept = self.cache.as_ref().filter(|_| self.debug).map(|cache| cache.path(&key));
        let c_file = kept.unwrap_or_else(|| scratch.path().join("source")).with_extension("c");
        let built = scratch.path().join(format!("built{DLL_SUFFIX}"));
        fs::write(&c_file, &text).map_err(io_error)?;
        // The body's lines are numbered as a file of this name, which the compiler then quotes.
        fs::write(scratch.path().join("kernel"), &kernel.code).map_err(io_error)?;
        self.run(scratch.path(), &c_file, &built)?;
        let library = open(&built).map_err(|error| {
            Error::compile(format!("the kernel does not link: {error}"), BODY_HELP)
        })?;
        self.compiled.fetch_add(1, Relaxed);

        if let Some(cache) = &self.cache
            && let Err(error) = fs::read(&built).and_then(|bytes| cache.put(&key, &bytes))
        {
            tracing::warn!("a kernel was not cached: {error}");
        }
        // A debugger and a profiler need the file to stay, as the cache's does.
        Ok(from_cache().unwrap_or(library))
    }

    /// A new folder that has room, and from which a kernel can be loaded. A container's temporary
    /// folder is often read-only or `noexec`.
    fn scratch(&self) -> Result<TempDir> {
        let in_cache = self.cache.as_ref().map(|cache| cache.path(&[]).with_file_name(""));
        let mut failures = Vec::new();
        for place in places::for_code(None).into_iter().chain(in_cache) {
            match places::prepare(&place)
                .and_then(|()| TempDir::with_prefix_in("hotbay-cc-", &place))
            {
                Ok(scratch) => return Ok(scratch),
                Err(error) => failures.push(format!("{}: {error}", place.display())),
            }
        }
        Err(Error::unavailable(format!(
            "there is no folder to compile in ({})",
            failures.join("; ")
        ))
        .with_help("set the backend's `cache_dir` to a folder that has room and allows execution"))
    }

    fn run(&self, scratch: &Path, c_file: &Path, built: &Path) -> Result<()> {
        let log = File::create(scratch.join("log")).map_err(io_error)?;
        let mut command = system::command(&self.program);
        command.arg(c_file).arg("-o").arg(built).args(&self.flags).current_dir(scratch);
        command.env("TMPDIR", scratch).env("PATH", search::search_path(Some(&self.program)));
        command.stdout(log.try_clone().map_err(io_error)?).stderr(log);
        let (mut compiler, start) = (command.spawn().map_err(io_error)?, Instant::now());
        let limit = Duration::from_millis(self.limit.load(Relaxed));
        let status = loop {
            // An error means that it has ended, and that the program has taken its status.
            if let Some(status) = compiler.try_wait().transpose() {
                break status.ok();
            }
            if start.elapsed() > limit {
                system::kill(&mut compiler);
                let _ = compiler.wait();
                return Err(Error::unavailable(format!("the C compiler took more than {limit:?}"))
                    .with_code("timeout")
                    .with_help("if it is only slow, raise the backend's `compile_seconds`"));
            }
            std::thread::sleep((start.elapsed() / 32).min(Duration::from_millis(20)));
        };
        if system::has_succeeded(scratch, status).map_err(io_error)? {
            return Ok(());
        }
        let log = fs::read(scratch.join("log")).map_err(io_error)?;
        let log = String::from_utf8_lossy(&log);
        Err(Error::compile(format!("the kernel does not compile:\n{}", log.trim_end()), BODY_HELP))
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

fn open(path: &Path) -> Result<Library, libloading::Error> {
    // SAFETY: the file is whole and was built from our own text, which has no constructor.
    unsafe { system::open(path.to_owned()) }
}

fn io_error(error: io::Error) -> Error {
    Error::unavailable(format!("the C compiler could not be run: {error}"))
        .with_help("check the limits on processes and memory, and the room in the temporary folder")
}
