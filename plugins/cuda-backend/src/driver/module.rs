//! Code loaded on a device, and its launches. cust's own type would lose the assembler's log.

use std::ffi::{CStr, CString, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use cust::sys::CUfunction_attribute::{self, *};
use cust::sys::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
use cust::sys::{self, CUfunction, CUmodule, CUstream};
use hotbay_plugin_api::{Error, Result};
use smallvec::SmallVec;

use super::context::Context;
use super::status::{Checked, too_old};

pub(crate) struct Module {
    raw: CUmodule,
    context: Arc<Context>,
}

// SAFETY: the driver's handles may be used from any thread, and from several at once.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    /// Loads PTX, or a whole cubin or fatbin: the driver is told no length.
    pub(crate) fn load(context: &Arc<Context>, image: &[u8]) -> Result<Arc<Self>> {
        // The copy is aligned for an ELF header, ends in the NUL that PTX needs, and leaves the
        // driver no pointer into the plugin's file.
        let mut aligned = vec![0_u64; image.len() / 8 + 1];
        // SAFETY: the new vector has more bytes than the image.
        unsafe { aligned.as_mut_ptr().cast::<u8>().copy_from(image.as_ptr(), image.len()) };
        let mut log = vec![0_u8; 16 << 10];
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), without_provenance_mut(log.len() - 1)];
        let mut raw = null_mut();
        context.run(|| {
            let (image, options) = (aligned.as_ptr().cast(), options.as_mut_ptr());
            // SAFETY: the image is whole, and each of the two options has its value.
            let result = unsafe {
                sys::cuModuleLoadDataEx(&mut raw, image, 2, options, values.as_mut_ptr())
            };
            result.checked().map_err(|failure| {
                let error = Error::from(failure);
                let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
                let message = format!("{error}\n{log}").trim_end().to_owned();
                match failure.code {
                    209 => Error::compile(message, "build it for this GPU's compute capability"),
                    200 | 218 | 300..=303 => Error::compile(message, "correct the PTX or cubin"),
                    221 | 223 => Error::unavailable(message).with_help(
                        "install the driver's libnvidia-ptxjitcompiler, and unset \
                         CUDA_DISABLE_PTX_JIT",
                    ),
                    222 => too_old(message),
                    _ => error,
                }
            })
        })?;
        Ok(Arc::new(Self { raw, context: Arc::clone(context) }))
    }

    pub(crate) fn function(self: &Arc<Self>, name: &str) -> Result<Function> {
        let missing = || {
            let help = "give the name of an `.entry`, which C++ mangles without `extern \"C\"`";
            Error::compile(format!("the code has no kernel called `{name}`"), help)
        };
        let (mut raw, c_name) = (null_mut(), CString::new(name).map_err(|_| missing())?);
        self.context.run(|| {
            // SAFETY: the module lives, and the pointers are to locals.
            let found = unsafe { sys::cuModuleGetFunction(&mut raw, self.raw, c_name.as_ptr()) };
            found.checked().map_err(|fail| if fail.code == 500 { missing() } else { fail.into() })
        })?;
        Ok(Function { raw, name: name.to_owned(), module: Arc::clone(self) })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: this is the module's last use, and none of its kernels is queued.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.raw) });
    }
}

/// The threads of a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
}

/// One kernel of a module.
pub(crate) struct Function {
    raw: CUfunction,
    /// For people.
    pub(crate) name: String,
    module: Arc<Module>,
}

// SAFETY: the driver's handles may be used from any thread, and from several at once.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    fn attribute(&self, attribute: CUfunction_attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the function lives, and the pointer is to a local.
        let get = || unsafe { sys::cuFuncGetAttribute(&mut value, attribute, self.raw) };
        self.module.context.call(get)?;
        Ok(value as u32)
    }

    /// The most threads that a block has the registers for.
    pub(crate) fn max_threads(&self) -> Result<u32> {
        self.attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
    }

    /// Lets launches have all that the kernel's static shared memory leaves of a block's `total`,
    /// and returns that. Unless asked, the driver stops at 48 KiB.
    pub(crate) fn allow_shared_memory(&self, total: u32) -> Result<u32> {
        let rest = total.saturating_sub(self.attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?);
        let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function lives.
        let set = || unsafe { sys::cuFuncSetAttribute(self.raw, attribute, rest as i32) };
        self.module.context.call(set)?;
        Ok(rest)
    }

    /// Queues a run. Each parameter is the first bytes of its slot.
    ///
    /// # Safety
    ///
    /// The stream must live, and its context must be current. There must be a slot for each
    /// parameter, and the kernel, so launched, must touch only memory that is its to touch until it
    /// ends.
    #[inline]
    pub(crate) unsafe fn launch(&self, on: CUstream, shape: Shape, slots: &[u64]) -> Result<()> {
        let Shape { grid: [x, y, z], block: [u, v, w], shared_bytes: shared } = shape;
        let mut params: SmallVec<[*mut c_void; 24]> =
            slots.iter().map(|slot| std::ptr::from_ref(slot).cast_mut().cast()).collect();
        let params = if slots.is_empty() { null_mut() } else { params.as_mut_ptr() };
        // SAFETY: the caller's promise. The driver copies the parameters before it returns.
        unsafe { sys::cuLaunchKernel(self.raw, x, y, z, u, v, w, shared, on, params, null_mut()) }
            .checked()?;
        Ok(())
    }
}
