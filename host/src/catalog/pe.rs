//! Shared libraries of Windows.

use hotbay_plugin_api::abi::MANIFEST_SECTION;
use object::pe::{self, ImageDosHeader, ImageImportDescriptor, ImageNtHeaders64};
use object::read::pe::{ImageNtHeaders, SectionTable};
use object::{LittleEndian as LE, Pod, ReadRef};

use super::binary::{
    Binary, MOST_NEEDS, Needs, foreign, malformed, manifest, not_a_plugin, part, within,
};
use crate::error::Result;

/// The longest name of a file, with its NUL.
const MOST_NAME_BYTES: u32 = 256;

pub(super) fn read<'a>(data: impl ReadRef<'a>, len: u64) -> Result<Binary> {
    let mut offset = u64::from(record::<ImageDosHeader>(data, len, 0)?.nt_headers_offset());
    let start = record::<ImageNtHeaders64>(data, len, offset)?;
    if start.signature() != pe::IMAGE_NT_SIGNATURE {
        return Err(not_a_plugin("it is not a shared library"));
    }
    let file = start.file_header();
    let architecture = match file.machine.get(LE) {
        pe::IMAGE_FILE_MACHINE_AMD64 => "x86_64",
        pe::IMAGE_FILE_MACHINE_ARM64 => "aarch64",
        pe::IMAGE_FILE_MACHINE_I386 | pe::IMAGE_FILE_MACHINE_ARMNT => "a 32-bit system",
        _ => "another processor",
    };
    if architecture != std::env::consts::ARCH {
        return Err(foreign(architecture));
    }
    if !file.characteristics.get(LE).contains(pe::IMAGE_FILE_DLL) {
        return Err(not_a_plugin("it is a program, not a shared library"));
    }
    let headers = size_of::<u32>()
        + pe::IMAGE_SIZEOF_FILE_HEADER
        + usize::from(file.size_of_optional_header.get(LE))
        + usize::from(file.number_of_sections.get(LE)) * pe::IMAGE_SIZEOF_SECTION_HEADER;
    part(data, len, offset, headers as u64)?;
    let (header, directories) = ImageNtHeaders64::parse(data, &mut offset).map_err(malformed)?;
    let sections = header.sections(data, offset).map_err(malformed)?;
    for section in sections.iter().filter(|section| section.size_of_raw_data.get(LE) != 0) {
        let (offset, size) =
            (section.pointer_to_raw_data.get(LE), section.size_of_raw_data.get(LE));
        within(len, offset.into(), size.into())?;
    }
    // Symbols and a signature follow the sections. A file without them is still being copied.
    if let symbols @ 1.. = u64::from(file.pointer_to_symbol_table.get(LE)) {
        let size = u64::from(file.number_of_symbols.get(LE)) * pe::IMAGE_SIZEOF_SYMBOL as u64;
        let names = record::<[u8; 4]>(data, len, symbols + size)?;
        within(len, symbols + size, u32::from_le_bytes(*names).into())?;
    }
    if let Some(signature) = directories.get(pe::IMAGE_DIRECTORY_ENTRY_SECURITY) {
        // This directory alone gives an offset in the file, not an address.
        let (offset, size) = signature.address_range();
        within(len, offset.into(), size.into())?;
    }

    let section = sections.iter().find(|section| section.raw_name() == MANIFEST_SECTION.as_bytes());
    let range = section.map(|section| section.pe_file_range());
    let table = directories.get(pe::IMAGE_DIRECTORY_ENTRY_IMPORT);
    let libraries = table.map(|table| imports(data, len, &sections, table.address_range().0));
    Ok(Binary {
        manifest: range
            .map(|(at, size)| manifest(data, len, at.into(), size.into()))
            .transpose()?,
        // The host has the loader look in the plugin's own folder first.
        needs: Needs {
            libraries: libraries.transpose()?.unwrap_or_default(),
            search_path: vec!["$ORIGIN".to_owned()],
            yields_to_environment: false,
        },
    })
}

/// The libraries that the import table at `address` names.
fn imports<'a>(
    data: impl ReadRef<'a>,
    len: u64,
    sections: &SectionTable<'_>,
    address: u32,
) -> Result<Vec<String>> {
    let locate = |address| {
        sections.pe_file_range_at(address).ok_or_else(|| malformed("an import is in no section"))
    };
    let (table, room) = locate(address)?;
    let step = size_of::<ImageImportDescriptor>();
    let mut libraries = Vec::new();
    for entry in (0..u64::from(room)).step_by(step).take(MOST_NEEDS) {
        let name =
            record::<ImageImportDescriptor>(data, len, u64::from(table) + entry)?.name.get(LE);
        if name == 0 {
            break;
        }
        let (offset, room) = locate(name)?;
        let text = part(data, len, offset.into(), room.min(MOST_NAME_BYTES).into())?;
        let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
        libraries.push(String::from_utf8_lossy(text).into_owned());
    }
    Ok(libraries)
}

fn record<'a, T: Pod>(data: impl ReadRef<'a>, len: u64, offset: u64) -> Result<&'a T> {
    let bytes = part(data, len, offset, size_of::<T>() as u64)?;
    Ok(object::from_bytes(bytes).map_err(|()| malformed("a header is misplaced"))?.0)
}
