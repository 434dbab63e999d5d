//! Turns a backend, or named ops, into a plugin file.

use crate::{Backend, abi, glue};

/// Makes the crate, built as a `cdylib`, a plugin for a type that implements [`Backend`].
///
/// It embeds the manifest and exports the entry point. On Linux it also takes over the crate's
/// thread-local destructors and counts its threads, so that the code can be unmapped after a swap.
/// Use it once, in a crate that no program links. Keep `panic = "unwind"`: with `abort`, a panic
/// ends the host's process.
#[macro_export]
macro_rules! export {
    ($backend:ty) => {
        const _: () = {
            const TEXT: &str = <$backend as $crate::Backend>::MANIFEST;

            #[used]
            #[unsafe(link_section = ".hotbay")]
            static MANIFEST: [u8; TEXT.len()] = $crate::__export::manifest_bytes(TEXT);

            #[unsafe(no_mangle)]
            unsafe extern "C" fn hotbay_plugin_query(
                name: $crate::abi::Bytes,
                size: *mut u64,
            ) -> *const () {
                // Older compilers let the linker drop a section that no code refers to.
                ::core::hint::black_box(&MANIFEST);
                // SAFETY: the two functions have one contract.
                unsafe { $crate::__export::query::<$backend>()(name, size) }
            }
        };

        #[cfg(all(not(test), target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]
        $crate::__bind_thread_functions!("jmp");
        #[cfg(all(not(test), target_os = "linux", target_env = "gnu", target_arch = "aarch64"))]
        $crate::__bind_thread_functions!("b");
    };
}

/// As [`export!`], for a type that implements [`OpPlugin`](crate::OpPlugin).
#[macro_export]
macro_rules! export_ops {
    ($plugin:ty) => {
        $crate::export!($crate::__export::Deviceless<$plugin>);
    };
}

/// As [`export!`], for a manifest that defines one named op, the type into which that op's attributes
/// are read, and the function that has the contract of [`NamedOps::call`](crate::NamedOps::call).
///
/// ```
/// # use hotbay_plugin_api::{Call, Result, export_op};
/// # const MANIFEST: &str = "{}";
/// #[derive(serde::Deserialize)]
/// struct Attributes {
///     factor: f32,
/// }
///
/// fn scale(attributes: &Attributes, call: &Call) -> Result<()> {
///     let (x, mut out) = (call.input::<f32>(0)?, call.output::<f32>(1)?);
///     for i in 0..x.len() {
///         out[i] = attributes.factor * x[i];
///     }
///     Ok(())
/// }
///
/// # #[cfg(any())]
/// export_op!(MANIFEST, Attributes, scale);
/// ```
#[macro_export]
macro_rules! export_op {
    ($manifest:expr, $attributes:ty, $function:path) => {
        struct __HotbayOp;

        impl $crate::NamedOps for __HotbayOp {
            type Plan = $attributes;

            fn prepare(&self, request: &$crate::PlanRequest<'_>) -> $crate::Result<$attributes> {
                request.attributes()
            }

            #[inline]
            fn call(&self, plan: &$attributes, call: &$crate::Call<'_>) -> $crate::Result<()> {
                $function(plan, call)
            }
        }

        impl $crate::OpPlugin for __HotbayOp {
            const MANIFEST: &'static str = $manifest;
            type Config = $crate::serde_json::Value;

            fn initialize(_: Self::Config) -> $crate::Result<Self> {
                Ok(Self)
            }
        }

        $crate::export_ops!(__HotbayOp);
    };
}

/// Defines hidden symbols named as libc's, which the plugin's own code then binds to.
#[doc(hidden)]
#[macro_export]
macro_rules! __bind_thread_functions {
    ($jump:literal) => {
        $crate::__bind_thread_functions!($jump,
            "__cxa_thread_atexit_impl" on_thread_exit,
            "pthread_create" create_thread,
            "pthread_key_create" key_create,
            "pthread_key_delete" key_delete,
            "pthread_getspecific" key_get,
            "pthread_setspecific" key_set);
    };
    ($jump:literal, $($symbol:literal $ours:ident),*) => {$(
        ::core::arch::global_asm!(
            ".pushsection .text",
            ".p2align 2",
            concat!(".globl ", $symbol),
            concat!(".hidden ", $symbol),
            concat!(".type ", $symbol, ", %function"),
            concat!($symbol, ": ", $jump, " {ours}"),
            ".popsection",
            ours = sym $crate::__export::$ours,
        );
    )*};
}

/// The manifest as an array, which a section can hold.
pub const fn manifest_bytes<const N: usize>(text: &str) -> [u8; N] {
    match text.as_bytes().first_chunk() {
        Some(bytes) => *bytes,
        None => panic!("the array is longer than the manifest"),
    }
}

/// The entry point of a backend in a file of its own.
pub fn query<B: Backend>() -> abi::Query {
    glue::query::<B, true>
}
