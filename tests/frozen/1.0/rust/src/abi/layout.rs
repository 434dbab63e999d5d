//! abi_stable's descriptions of the tables, which a plugin built with the Rust SDK publishes.

use super::Bytes;

/// The name of [`LayoutTable`]. It carries abi_stable's version, because the descriptions are
/// that crate's own types. A plugin without this table is checked by the size of each table.
pub const LAYOUT_INTERFACE: &str = "hotbay.abi-stable-0.11/1";

/// State: any. Threads: any.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct LayoutTable {
    /// Returns the `TypeLayout` of the table called `name`, or null.
    pub layout: unsafe extern "C" fn(name: Bytes) -> *const (),
}
