//! Asks a plugin for its tables, and checks each before any of its functions is called.

use abi_stable::StableAbi;
use abi_stable::abi_stability::abi_checking::{
    CheckingGlobals, check_layout_compatibility_with_globals,
};
use abi_stable::type_layout::TypeLayout;
use hotbay_plugin_api::abi;

use crate::error::{Code, Error, Result};

#[derive(Clone, Copy)]
pub(super) struct Tables {
    pub(super) lifecycle: abi::LifecycleTable,
    pub(super) device: abi::DeviceTable,
    pub(super) ops: Option<abi::OpsTable>,
    pub(super) kernel: Option<abi::KernelTable>,
    pub(super) handover: Option<abi::HandoverTable>,
    pub(super) native: Option<abi::NativeTable>,
    pub(super) fence: Option<abi::FenceTable>,
    pub(super) pool: Option<abi::PoolTable>,
    pub(super) import: Option<abi::ImportTable>,
    pub(super) call: Option<abi::CallTable>,
    pub(super) threads: Option<abi::ThreadsTable>,
    #[cfg_attr(windows, expect(dead_code, reason = "Windows has no workers"))]
    pub(super) shared: Option<abi::SharedTable>,
}

impl Tables {
    /// `check_layouts` is off for a backend that was compiled with the host's own types.
    ///
    /// # Safety
    ///
    /// `query` must keep the ABI's contract, and its code must stay mapped while the tables are used.
    pub(super) unsafe fn read(query: abi::Query, check_layouts: bool) -> Result<Self> {
        let missing = |name| mismatch(name, "is missing");
        // SAFETY: the caller's promise; each name is paired with the type that the ABI gives it.
        unsafe {
            let layouts = if check_layouts { sized(query, abi::LAYOUT_INTERFACE)? } else { None };
            Ok(Self {
                lifecycle: checked(query, layouts, abi::LIFECYCLE_INTERFACE)?
                    .ok_or_else(|| missing(abi::LIFECYCLE_INTERFACE))?,
                device: checked(query, layouts, abi::DEVICE_INTERFACE)?
                    .ok_or_else(|| missing(abi::DEVICE_INTERFACE))?,
                ops: checked(query, layouts, abi::OPS_INTERFACE)?,
                kernel: checked(query, layouts, abi::KERNEL_INTERFACE)?,
                handover: checked(query, layouts, abi::HANDOVER_INTERFACE)?,
                native: checked(query, layouts, abi::NATIVE_INTERFACE)?,
                fence: checked(query, layouts, abi::FENCE_INTERFACE)?,
                pool: checked(query, layouts, abi::POOL_INTERFACE)?,
                import: checked(query, layouts, abi::IMPORT_INTERFACE)?,
                call: checked(query, layouts, abi::CALL_INTERFACE)?,
                threads: checked(query, layouts, abi::THREADS_INTERFACE)?,
                shared: checked(query, layouts, abi::SHARED_INTERFACE)?,
            })
        }
    }
}

fn mismatch(name: &str, fault: &str) -> Error {
    let ours = abi::ABI_VERSION;
    let message =
        format!("it claims ABI {ours}, as this host speaks, but its table {name} {fault}");
    let help =
        "upgrade the plugin: rebuild it against an unmodified hotbay-plugin-api 1 or hotbay.h";
    Error::new(Code::ABI_MISMATCH, message, help)
}

/// # Safety
///
/// As for [`Tables::read`]; and `T` must consist of function pointers.
unsafe fn sized<T: Copy>(query: abi::Query, name: &str) -> Result<Option<T>> {
    let mut size = 0;
    // SAFETY: the caller's promise.
    let table = unsafe { query(abi::Bytes::new(name.as_bytes()), &mut size) };
    if table.is_null() {
        return Ok(None);
    }
    if size != size_of::<T>() as u64 || !table.cast::<T>().is_aligned() {
        return Err(mismatch(name, &format!("has {size} bytes, not {}", size_of::<T>())));
    }
    // SAFETY: the table has that many aligned bytes.
    let entries = unsafe {
        std::slice::from_raw_parts(table.cast::<usize>(), size_of::<T>() / size_of::<usize>())
    };
    if let Some(index) = entries.iter().position(|&entry| entry == 0) {
        return Err(mismatch(name, &format!("has a null in entry {index}")));
    }
    // SAFETY: it has `T`'s size and alignment, and no function pointer in it is null.
    Ok(Some(unsafe { *table.cast::<T>() }))
}

/// # Safety
///
/// As for [`sized`].
unsafe fn checked<T: Copy + StableAbi>(
    query: abi::Query,
    layouts: Option<abi::LayoutTable>,
    name: &str,
) -> Result<Option<T>> {
    // SAFETY: the caller's promise.
    let table = unsafe { sized::<T>(query, name) }?;
    // SAFETY: the interface's name fixes the version of `TypeLayout`. The reference is not truly
    // static, but the checker and its globals are dropped before this function returns.
    let theirs = layouts.and_then(|all| unsafe {
        (all.layout)(abi::Bytes::new(name.as_bytes())).cast::<TypeLayout>().as_ref()
    });
    if let (Some(_), Some(theirs)) = (table, theirs)
        && let Err(errors) =
            check_layout_compatibility_with_globals(T::LAYOUT, theirs, &CheckingGlobals::new())
    {
        tracing::debug!("the layouts of {name} differ:\n{errors}");
        let (ours, theirs) = (T::LAYOUT.package_version(), theirs.package_version());
        return Err(mismatch(
            name,
            &format!("has another layout (its SDK is {theirs}, the host's {ours})"),
        ));
    }
    Ok(table)
}
