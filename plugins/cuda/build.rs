//! Binds cust's calls to the plugin's own forwarders.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        // Otherwise a driver that the program links would answer cust in their place.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
        // A driver function with no forwarder then fails the build, instead of the load.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,defs");
    }
}
