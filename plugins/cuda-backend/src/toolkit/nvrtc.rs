//! NVRTC, NVIDIA's compiler of CUDA C. It needs no GPU.

#![allow(non_camel_case_types)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hotbay_plugin_api::{ComputeCapability, Error, Result};

use super::{headers, search};
use crate::loader::{self, functions};
use crate::version::Version;

type nvrtcProgram = *mut c_void;
type nvrtcResult = c_int;

const NVRTC_SUCCESS: c_int = 0;
const NVRTC_ERROR_INVALID_OPTION: c_int = 5;
const NVRTC_ERROR_COMPILATION: c_int = 6;

functions! {
    Api -> nvrtcResult;
    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int);
    fn nvrtcGetNumSupportedArchs(count: *mut c_int);
    fn nvrtcGetSupportedArchs(archs: *mut c_int);
    fn nvrtcCreateProgram(
        program: *mut nvrtcProgram,
        source: *const c_char,
        name: *const c_char,
        count: c_int,
        headers: *const *const c_char,
        names: *const *const c_char,
    );
    fn nvrtcDestroyProgram(program: *mut nvrtcProgram);
    fn nvrtcAddNameExpression(program: nvrtcProgram, name: *const c_char);
    fn nvrtcCompileProgram(program: nvrtcProgram, count: c_int, options: *const *const c_char);
    fn nvrtcGetLoweredName(program: nvrtcProgram, name: *const c_char, out: *mut *const c_char);
    fn nvrtcGetProgramLogSize(program: nvrtcProgram, size: *mut usize);
    fn nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
    fn nvrtcGetPTXSize(program: nvrtcProgram, size: *mut usize);
    fn nvrtcGetPTX(program: nvrtcProgram, ptx: *mut c_char);
    fn nvrtcGetCUBINSize(program: nvrtcProgram, size: *mut usize);
    fn nvrtcGetCUBIN(program: nvrtcProgram, cubin: *mut c_char);
}

/// What to compile to, for an architecture such as 86.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Target {
    Ptx(u32),
    Cubin(u32),
}

impl Target {
    /// The options for this target, and then `more`, which may replace the architecture and the
    /// language's standard. NVRTC refuses an option that is given twice.
    ///
    /// Line numbers cost no speed, and let profilers and `compute-sanitizer` point into the source.
    pub(crate) fn options(self, more: &[String]) -> Vec<String> {
        let (arch, lines) = match self {
            Self::Ptx(arch) => (format!("compute_{arch}"), None),
            Self::Cubin(arch) => (format!("sm_{arch}"), Some("")),
        };
        let defaults = [
            (["--gpu-architecture", "-arch"], Some(format!("={arch}"))),
            (["--std", "-std"], Some("=c++17".to_owned())),
            (["--generate-line-info", "-lineinfo"], lines.map(str::to_owned)),
        ];
        let is_given = |name: &&str| more.iter().any(|option| option.starts_with(name));
        let kept = defaults.into_iter().filter(|(names, _)| !names.iter().any(is_given));
        let own = kept.filter_map(|([name, _], value)| Some(format!("{name}{}", value?)));
        own.chain(more.iter().cloned()).collect()
    }
}

/// Code for the driver.
pub(crate) struct Built {
    /// The kernel's name in the image.
    pub(crate) entry: String,
    pub(crate) image: Vec<u8>,
}

pub(crate) struct Nvrtc {
    api: Api,
    pub(crate) version: Version,
    archs: Vec<c_int>,
    folder: Option<PathBuf>,
}

impl Nvrtc {
    /// The first of `files` that compiles for such a device, or what was wrong with each.
    pub(crate) fn first_that_serves(
        files: &[PathBuf],
        device: ComputeCapability,
        driver: Version,
    ) -> Result<(Self, Target), Vec<String>> {
        let mut objections = Vec::new();
        for file in files {
            let nvrtc = match Self::open(file) {
                Ok(nvrtc) => nvrtc,
                // A bare name is only a guess, but a whole path is of a file that is there.
                Err(reason) => {
                    objections.extend(file.is_absolute().then_some(reason));
                    continue;
                }
            };
            let objection = match nvrtc.target(device, driver) {
                None => format!(
                    "makes no code that a driver for CUDA {driver} runs at compute capability {device}"
                ),
                Some(target) => match nvrtc.try_compiling(target) {
                    Ok(()) => return Ok((nvrtc, target)),
                    Err(error) => format!("cannot compile ({error})"),
                },
            };
            objections.push(format!("NVRTC {} at {} {objection}", nvrtc.version, file.display()));
        }
        Err(objections)
    }

    pub(crate) fn open(path: &Path) -> Result<Self, String> {
        let api = Api::open(path)?;
        let (mut major, mut minor, mut count, mut archs) = (0, 0, 0, Vec::new());
        // SAFETY: the pointers are to locals, and the vector has the length that NVRTC named.
        let answered = unsafe {
            (api.nvrtcVersion)(&mut major, &mut minor) == NVRTC_SUCCESS
                && (api.nvrtcGetNumSupportedArchs)(&mut count) == NVRTC_SUCCESS
                && {
                    archs.resize(count as usize, 0);
                    (api.nvrtcGetSupportedArchs)(archs.as_mut_ptr()) == NVRTC_SUCCESS
                }
        };
        if !answered {
            return Err(format!("{} does not say what it can compile", path.display()));
        }
        let folder = loader::folder_of(api.nvrtcVersion as *const (), path);
        if let Some(folder) = &folder {
            // NVRTC opens this library by its bare name, and some wheels have no run path. The loader
            // finds one that is open already. If it is elsewhere, a compilation will tell.
            let _ = loader::open(&folder.join(match cfg!(windows) {
                true => format!("nvrtc-builtins64_{major}{minor}.dll"),
                false => format!("libnvrtc-builtins.so.{major}.{minor}"),
            }));
        }
        let version = Version { major: major as u32, minor: minor as u32 };
        Ok(Self { api, version, archs, folder })
    }

    /// The folders of NVIDIA's headers that suit it.
    pub(crate) fn header_folders(&self) -> Vec<PathBuf> {
        headers::folders(self.folder.as_deref(), self.version.major, search::toolkits())
    }

    /// `None` if it can make nothing that this driver runs on such a device.
    fn target(&self, device: ComputeCapability, driver: Version) -> Option<Target> {
        let (own, archs) = (10 * device.major + device.minor, self.archs.iter());
        let arch = archs.map(|&arch| arch as u32).filter(|&arch| arch <= own).max()?;
        // A driver refuses PTX of a later release, but takes a cubin of its own major release. PTX
        // is for a device that is newer than NVRTC: the driver must compile it again at each load.
        if arch != own && self.version <= driver {
            return Some(Target::Ptx(arch));
        }
        (self.version.major <= driver.major && arch / 10 == device.major)
            .then_some(Target::Cubin(arch))
    }

    /// A compilation takes up to 0.2 s, so the library that last passed is not tried again.
    fn try_compiling(&self, target: Target) -> Result<()> {
        static PASSED: AtomicUsize = AtomicUsize::new(0);
        let identity = self.api.nvrtcVersion as usize;
        if PASSED.load(Relaxed) != identity {
            self.try_options(&target.options(&[]))?;
            PASSED.store(identity, Relaxed);
        }
        Ok(())
    }

    /// Compiles an empty kernel.
    pub(crate) fn try_options(&self, options: &[String]) -> Result<()> {
        self.compile("__global__ void idle() {}", "idle", options).map(drop)
    }

    /// `entry` is a C++ name, such as `scale` or `math::scale<float>`.
    pub(crate) fn compile(&self, source: &str, entry: &str, options: &[String]) -> Result<Built> {
        let text = |text: &str| {
            CString::new(text)
                .map_err(|_| Error::compile("the kernel holds a NUL byte", "remove it"))
        };
        let (source, entry, api) = (text(source)?, text(entry)?, &self.api);
        let options = options.iter().map(|one| text(one)).collect::<Result<Vec<_>>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let names = headers::STANDARD.map(|(name, _)| name.as_ptr());
        let texts = headers::STANDARD.map(|(_, text)| text.as_ptr());
        let mut program = Program { raw: null_mut(), api };
        let mut lowered = null();
        // SAFETY: every string ends in NUL and outlives the call, each list has the given length,
        // and the lowered name is copied while the program lives.
        let entry = unsafe {
            let (raw, name) = (&mut program.raw, c"kernel".as_ptr());
            let (count, texts, names) = (names.len() as c_int, texts.as_ptr(), names.as_ptr());
            let status = (api.nvrtcCreateProgram)(raw, source.as_ptr(), name, count, texts, names);
            program.check(status)?;
            let raw = program.raw;
            program.check((api.nvrtcAddNameExpression)(raw, entry.as_ptr()))?;
            program.check((api.nvrtcCompileProgram)(
                raw,
                options.len() as c_int,
                options.as_ptr(),
            ))?;
            program.check((api.nvrtcGetLoweredName)(raw, entry.as_ptr(), &mut lowered))?;
            CStr::from_ptr(lowered).to_string_lossy().into_owned()
        };
        // For a virtual architecture, such as `compute_90`, the cubin is empty.
        let image = (program.output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN))
            .filter(|cubin| !cubin.is_empty())
            .or_else(|| program.text(api.nvrtcGetPTXSize, api.nvrtcGetPTX).map(Vec::from));
        Ok(Built { entry, image: image.ok_or_else(|| Error::fault("NVRTC gave no code"))? })
    }
}

type GetSize = unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult;
type GetBytes = unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult;

struct Program<'a> {
    raw: nvrtcProgram,
    api: &'a Api,
}

impl Program<'_> {
    fn output(&self, get_size: GetSize, get: GetBytes) -> Option<Vec<u8>> {
        let mut size = 0;
        // SAFETY: NVRTC refuses a null program, and writes as many bytes as it named.
        unsafe {
            (get_size(self.raw, &mut size) == NVRTC_SUCCESS).then_some(())?;
            let mut bytes = vec![0; size];
            (get(self.raw, bytes.as_mut_ptr().cast()) == NVRTC_SUCCESS).then_some(bytes)
        }
    }

    fn text(&self, get_size: GetSize, get: GetBytes) -> Option<String> {
        let bytes = self.output(get_size, get)?;
        Some(String::from_utf8_lossy(&bytes).trim_end_matches(['\0', '\n']).to_owned() + "\n")
    }

    fn check(&self, status: nvrtcResult) -> Result<()> {
        if status == NVRTC_SUCCESS {
            return Ok(());
        }
        let log = self.text(self.api.nvrtcGetProgramLogSize, self.api.nvrtcGetProgramLog);
        let log = log.as_deref().unwrap_or_default().trim_end();
        Err(match status {
            NVRTC_ERROR_COMPILATION => {
                Error::compile(format!("the kernel does not compile:\n{log}"), "correct its code")
            }
            NVRTC_ERROR_INVALID_OPTION => Error::bad_config(
                format!("NVRTC refuses an option: {log}"),
                "correct `nvrtc_options`",
            ),
            _ => Error::unavailable(format!("NVRTC failed with status {status}: {log}"))
                .with_help("check that its libnvrtc-builtins lies beside it"),
        })
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: this is the program's last use.
            unsafe { (self.api.nvrtcDestroyProgram)(&mut self.raw) };
        }
    }
}

#[cfg(test)]
mod needs_nvidia {
    use super::*;

    #[test]
    #[ignore = "needs the pinned NVRTC; .ci/cuda installs it"]
    fn a_device_that_nvrtc_knows_gets_a_cubin() {
        let path = std::env::var_os("HOTBAY_TEST_NVRTC_12").expect("run this through .ci/cuda");
        let nvrtc = Nvrtc::open(Path::new(&path)).unwrap();
        let target = |(major, minor), driver: (u32, u32)| {
            let driver = Version { major: driver.0, minor: driver.1 };
            nvrtc.target(ComputeCapability::new(major, minor), driver)
        };
        assert_eq!(target((8, 6), (12, 1)), Some(Target::Cubin(86)));
        assert_eq!(target((9, 0), (13, 0)), Some(Target::Cubin(90)));
        assert_eq!(target((12, 0), (13, 0)), Some(Target::Ptx(90)));
        assert_eq!(target((8, 6), (12, 0)), Some(Target::Cubin(86)));
        assert_eq!(target((10, 0), (12, 0)), None);
        assert_eq!(target((8, 6), (11, 8)), None);

        let options = Target::Cubin(86).options(&[]);
        let built = nvrtc.compile("__global__ void idle() {}", "idle", &options).unwrap();
        assert!(built.entry == "_Z4idlev" && crate::driver::is_whole(&built.image));
    }
}
