//! abi_stable compares the names of the packages that define two types.

fn main() {
    println!("cargo::rustc-env=CARGO_PKG_NAME=hotbay-plugin-api");
}
