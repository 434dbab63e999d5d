//! Feeds a plugin file to a scan: the file's reader, the manifest's, its schema and its defaults.
//! Input that is no ELF file is wrapped in one as its manifest.

#![no_main]

use std::fs;

/// The least library that has a `.hotbay` section.
fn library(manifest: &[u8]) -> Vec<u8> {
    const NAMES: &[u8; 16] = b"\0.hotbay\0.names\0";
    let mut file = vec![0; 256];
    let mut put = |at: usize, bytes: &[u8]| file[at..at + bytes.len()].copy_from_slice(bytes);
    put(0, b"\x7fELF\x02\x01\x01");
    put(16, &[3, 0, if cfg!(target_arch = "aarch64") { 183 } else { 62 }, 0, 1]);
    // Three section headers, of 64 bytes each, start at byte 64. The third has the names.
    put(40, &[64]);
    put(58, &[64, 0, 3, 0, 2]);
    for (header, name, kind, start, len) in [(128, 1, 1, 272, manifest.len()), (192, 9, 3, 256, 16)]
    {
        put(header, &[name, 0, 0, 0, kind]);
        put(header + 24, &u64::to_le_bytes(start));
        put(header + 32, &(len as u64).to_le_bytes());
    }
    [&file, &NAMES[..], manifest].concat()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let dir = std::env::temp_dir().join(format!("hotbay-fuzz-{}", std::process::id()));
    fs::create_dir_all(&dir).unwrap();
    let is_file = input.starts_with(b"\x7fELF");
    fs::write(dir.join("x.so"), if is_file { input.to_vec() } else { library(input) }).unwrap();
    match hotbay::inspect(dir.join("x.so")) {
        Ok(manifest) => {
            let builder = hotbay::Host::builder().builtin(false).plugin_dir(&dir);
            let builder = builder.config(manifest["fuzz_config"].clone());
            builder.config_schema(manifest["id"].as_str()).unwrap();
            builder.config_schema(None).unwrap();
        }
        Err(error) => assert!(is_file || *error.code() != hotbay::Code::NOT_A_PLUGIN),
    }
});
