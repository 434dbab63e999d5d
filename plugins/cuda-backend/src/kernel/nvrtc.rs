//! NVRTC, NVIDIA's compiler of CUDA C. It needs no GPU.

#![allow(non_camel_case_types)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};

use hotbay_plugin_api::{ComputeCapability, Error, Result};

use crate::driver::Version;
use crate::library::{self, functions};

type nvrtcProgram = *mut c_void;
type nvrtcResult = c_int;

const NVRTC_SUCCESS: c_int = 0;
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
    /// All the options of a compilation.
    pub(super) fn options(self) -> [String; 2] {
        let arch = match self {
            Self::Ptx(arch) => format!("--gpu-architecture=compute_{arch}"),
            Self::Cubin(arch) => format!("--gpu-architecture=sm_{arch}"),
        };
        [arch, "--std=c++17".to_owned()]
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
}

pub(super) fn no_compiler(reason: &str, driver: Version) -> Error {
    let wheel = if driver.major == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
    Error::unsupported(format!("{reason}, so portable and CUDA C kernels are off"))
        .with_code("no-compiler")
        .with_help(format!(
            "install the toolkit for CUDA {major}, or run `pip install '{wheel}=={major}.*'` and \
             set `nvrtc_library` to its {file}",
            file = library::file_name("nvrtc", driver.major),
            major = driver.major
        ))
}

impl Nvrtc {
    /// The newest one that the driver can run the output of.
    pub(crate) fn search(driver: Version) -> Result<Self> {
        let files = library::candidates("nvrtc", driver);
        let found = files.iter().find_map(|file| Self::open(file).ok());
        found.ok_or_else(|| no_compiler("NVRTC was not found", driver))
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
        let version = Version { major: major as u32, minor: minor as u32 };
        (answered.then_some(Self { api, version, archs }))
            .ok_or_else(|| format!("{} does not say what it can compile", path.display()))
    }

    /// `None` if it can make nothing that this driver runs on such a device.
    pub(crate) fn target(&self, device: ComputeCapability, driver: Version) -> Option<Target> {
        let archs = self.archs.iter().map(|&arch| arch as u32);
        let arch = archs.filter(|&arch| arch <= 10 * device.major + device.minor).max()?;
        // A driver refuses PTX of a later release, but takes a cubin of its own major release.
        if self.version <= driver {
            return Some(Target::Ptx(arch));
        }
        (self.version.major == driver.major && arch / 10 == device.major)
            .then_some(Target::Cubin(arch))
    }

    /// `entry` is a C++ name, such as `scale` or `math::scale<float>`.
    pub(crate) fn compile(&self, source: &str, entry: &str, target: Target) -> Result<Built> {
        let text = |text: &str| {
            CString::new(text)
                .map_err(|_| Error::compile("the kernel holds a NUL byte", "remove it"))
        };
        let (source, entry, api) = (text(source)?, text(entry)?, &self.api);
        let options = target.options().iter().map(|one| text(one)).collect::<Result<Vec<_>>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = Program { raw: null_mut(), api };
        let mut lowered = null();
        // SAFETY: every string ends in NUL and outlives the call, `options` has the given length,
        // and the lowered name is copied while the program lives.
        let entry = unsafe {
            let (raw, name) = (&mut program.raw, c"kernel".as_ptr());
            let status = (api.nvrtcCreateProgram)(raw, source.as_ptr(), name, 0, null(), null());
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
        let image = match target {
            Target::Ptx(_) => program.text(api.nvrtcGetPTXSize, api.nvrtcGetPTX).map(Vec::from),
            Target::Cubin(_) => program.output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
        };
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
    fn a_driver_older_than_nvrtc_gets_a_cubin() {
        let path = std::env::var_os("HOTBAY_TEST_NVRTC").expect("run this through .ci/cuda");
        let nvrtc = Nvrtc::open(Path::new(&path)).unwrap();
        let target = |(major, minor), driver: (u32, u32)| {
            let driver = Version { major: driver.0, minor: driver.1 };
            nvrtc.target(ComputeCapability::new(major, minor), driver)
        };
        assert_eq!(target((8, 6), (12, 1)), Some(Target::Ptx(86)));
        assert_eq!(target((12, 0), (13, 0)), Some(Target::Ptx(90)));
        assert_eq!(target((8, 6), (12, 0)), Some(Target::Cubin(86)));
        assert_eq!(target((10, 0), (12, 0)), None);
        assert_eq!(target((8, 6), (11, 8)), None);

        let built = nvrtc.compile("__global__ void idle() {}", "idle", Target::Cubin(86)).unwrap();
        assert!(built.entry == "_Z4idlev" && crate::kernel::binary::is_whole(&built.image));
    }
}
