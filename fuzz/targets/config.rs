//! Feeds a config file to the host: its decoding, its parser, and the host's and the CPU backend's
//! schemas.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let file = std::env::temp_dir().join(format!("hotbay-fuzz-{}.json", std::process::id()));
    std::fs::write(&file, input).unwrap();
    // This folder overrides any that the input names, so that none of those is read.
    let builder = hotbay::Host::builder().config_file(&file).plugin_dir(file.join("none"));
    if let Err(error) = builder.config_schema(Some("cpu")) {
        assert_eq!(*error.code(), hotbay::Code::BAD_CONFIG);
    }
});
