//! The driver's own launch, which hotbay's is measured against.

use std::ffi::{CString, c_char, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use hotbay::{Buffer, Element, Stream, args};
use libloading::Library;

use crate::Result;
use crate::jobs::Work;

type Handle = *mut c_void;
type Load = unsafe extern "C" fn(*mut Handle, *const c_char, u32, *mut i32, *mut usize) -> i32;
type Find = unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> i32;
type Launch =
    unsafe extern "C" fn(Handle, u32, u32, u32, u32, u32, u32, u32, u64, *mut Handle, usize) -> i32;

fn succeeded(code: i32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(format!("the driver gave error {code}").into()) }
}

/// Launches the kernel `reverse` on one thread. All the calls of a turn share one lease, in which
/// the context is current.
pub fn launches<T: Element>(stream: &Stream, ptx: &str, mut data: Buffer<T>) -> Result<Work> {
    let file = std::env::var_os("HOTBAY_TEST_DRIVER").unwrap_or("libcuda.so.1".into());
    let (ptx, mut log) = (CString::new(ptx)?, [0_u8; 256]);
    let (mut module, mut kernel) = (null_mut(), null_mut());
    // SAFETY: it is the driver that the plugin has open, those are its functions' signatures, and
    // options 5 and 6 are the place and the size of the error log.
    let launch: Launch = unsafe {
        let driver = ManuallyDrop::new(Library::new(file)?);
        let load: Load = *driver.get(b"cuModuleLoadDataEx")?;
        let find: Find = *driver.get(b"cuModuleGetFunction")?;
        let (mut options, mut values) = ([5, 6], [log.as_mut_ptr().expose_provenance(), log.len()]);
        stream.lease(args![&mut data], |_| {
            succeeded(load(
                &mut module,
                ptx.as_ptr(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            ))?;
            succeeded(find(&mut kernel, module, c"reverse".as_ptr()))
        })??;
        *driver.get(b"cuLaunchKernel")?
    };
    // SAFETY: those are the kernel's parameters, and it touches only the first element of `data`.
    Ok(Box::new(move |stream, calls| unsafe {
        stream.lease(args![&mut data], |lease| {
            let (mut address, mut scale, mut start) = (lease.address(0), 1.0_f32, 0_u32);
            let mut params: [Handle; 3] =
                [(&raw mut address).cast(), (&raw mut scale).cast(), (&raw mut start).cast()];
            let (on, params) = (lease.stream(), params.as_mut_ptr());
            (0..calls)
                .try_for_each(|_| succeeded(launch(kernel, 1, 1, 1, 1, 1, 1, 4, on, params, 0)))
        })?
    }))
}
