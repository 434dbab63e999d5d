//! What the simulation can read of a cubin. It runs no machine code, but a cubin that was built
//! with line numbers also holds the PTX that it came from.

use std::ffi::CStr;

pub(crate) struct Cubin {
    /// The 90 of `sm_90`.
    pub(crate) arch: i32,
    pub(crate) kernels: Vec<String>,
    pub(crate) ptx: Option<String>,
}

/// # Safety
///
/// `image` must be a whole cubin, aligned to eight bytes.
pub(crate) unsafe fn read(image: *const u8) -> Cubin {
    // SAFETY: the caller's promise. Every place comes from the image's own headers.
    unsafe {
        let header = &*image.cast::<libc::Elf64_Ehdr>();
        let first = image.add(header.e_shoff as usize).cast::<libc::Elf64_Shdr>();
        let section = |index: u16| first.add(index.into()).read_unaligned();
        let names = image.add(section(header.e_shstrndx).sh_offset as usize);
        // Version 8 of NVIDIA's ELF format moved the architecture up by one byte of the flags.
        let shift = if header.e_ident[libc::EI_ABIVERSION] >= 8 { 8 } else { 0 };
        let arch = i32::from((header.e_flags >> shift) as u8);
        let mut cubin = Cubin { arch, kernels: Vec::new(), ptx: None };
        for section in (0..header.e_shnum).map(section) {
            let name = CStr::from_ptr(names.add(section.sh_name as usize).cast()).to_string_lossy();
            cubin.kernels.extend(name.strip_prefix(".text.").map(str::to_owned));
            if name == ".nv_debug_ptx_txt" {
                let start = image.add(section.sh_offset as usize);
                let lines = std::slice::from_raw_parts(start, section.sh_size as usize);
                // The debugger's own sections follow the code.
                let text = String::from_utf8_lossy(lines).replace('\0', "\n");
                cubin.ptx = text.split("\n.section").next().map(str::to_owned);
            }
        }
        cubin
    }
}
