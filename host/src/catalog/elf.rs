//! Shared libraries of Linux.

use hotbay_plugin_api::abi::MANIFEST_SECTION;
use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, SectionTable};
use object::{LittleEndian as LE, ReadRef};

use super::binary::{
    Binary, MOST_NEEDS, Needs, foreign, malformed, manifest, not_a_plugin, part, within,
};
use crate::error::Result;

type Header = FileHeader64<LE>;

pub(super) fn read<'a>(data: impl ReadRef<'a>, len: u64) -> Result<Binary> {
    match part(data, len, 0, 6)? {
        [.., 2, 1] => {}
        [.., 1, _] => return Err(foreign("a 32-bit system")),
        [.., 2, 2] => return Err(foreign("a big-endian processor")),
        _ => return Err(malformed("its header names no word size")),
    }
    within(len, 0, size_of::<Header>() as u64)?;
    let header = Header::parse(data).map_err(malformed)?;
    let architecture = match header.e_machine(LE) {
        elf::EM_X86_64 => "x86_64",
        elf::EM_AARCH64 => "aarch64",
        elf::EM_RISCV => "riscv64",
        elf::EM_PPC64 => "powerpc64",
        _ => "another processor",
    };
    if architecture != std::env::consts::ARCH {
        return Err(foreign(architecture));
    }
    if header.e_type(LE) != elf::ET_DYN {
        return Err(not_a_plugin("it is a program or an object file, not a shared library"));
    }
    // The escape values for longer tables would have the reader allocate what the file says.
    let (segments, sections) = (header.e_phnum(LE), header.e_shnum(LE));
    if segments == u16::MAX || sections == 0 {
        return Err(not_a_plugin("it has no table of sections, so it has no manifest"));
    }
    within(len, header.e_phoff(LE), u64::from(segments) * u64::from(header.e_phentsize(LE)))?;
    within(len, header.e_shoff(LE), u64::from(sections) * u64::from(header.e_shentsize(LE)))?;
    for segment in header.program_headers(LE, data).map_err(malformed)? {
        within(len, segment.p_offset(LE), segment.p_filesz(LE))?;
    }
    let sections = header.sections(LE, data).map_err(malformed)?;
    let ranges = sections.iter().filter_map(|section| section.file_range(LE));
    ranges.into_iter().try_for_each(|(offset, size)| within(len, offset, size))?;

    let names = header.shstrndx(LE, data).map_err(malformed)? as usize;
    let names =
        sections.iter().nth(names).and_then(|names| names.file_range(LE)).unwrap_or_default();
    let names = part(data, len, names.0, names.1)?;
    let is_manifest = |section: &&elf::SectionHeader64<LE>| {
        let name = names.get(section.sh_name(LE) as usize..).unwrap_or_default();
        name.strip_prefix(MANIFEST_SECTION.as_bytes()).is_some_and(|rest| rest.starts_with(&[0]))
    };
    let range = sections.iter().find(is_manifest).and_then(|section| section.file_range(LE));
    Ok(Binary {
        manifest: range.map(|(offset, size)| manifest(data, len, offset, size)).transpose()?,
        needs: needs(data, len, &sections)?,
    })
}

fn needs<'a, R: ReadRef<'a>>(
    data: R,
    len: u64,
    sections: &SectionTable<'a, Header, R>,
) -> Result<Needs> {
    let mut needs = Needs::default();
    let Some(section) = sections.iter().find(|section| section.sh_type(LE) == elf::SHT_DYNAMIC)
    else {
        return Ok(needs);
    };
    part(data, len, section.sh_offset(LE), section.sh_size(LE))?;
    let Some((entries, strings)) = section.dynamic(LE, data).map_err(malformed)? else {
        return Ok(needs);
    };
    let strings = sections.strings(LE, data, strings).map_err(malformed)?;
    let named = |entry: &&elf::Dyn64<LE>| {
        matches!(entry.d_tag(LE), elf::DT_NEEDED | elf::DT_RPATH | elf::DT_RUNPATH)
    };
    for entry in entries.iter().filter(named).take(MOST_NEEDS) {
        let text = String::from_utf8_lossy(entry.string(LE, strings).map_err(malformed)?);
        if entry.d_tag(LE) == elf::DT_NEEDED {
            needs.libraries.push(text.into_owned());
            continue;
        }
        needs.yields_to_environment |= entry.d_tag(LE) == elf::DT_RUNPATH;
        needs.search_path.extend(text.split(':').map(str::to_owned));
        needs.search_path.truncate(MOST_NEEDS);
    }
    Ok(needs)
}

#[derive(Clone, Copy)]
pub(super) enum Symbols {
    /// GCC gives this binding to the statics of C++'s inline functions and templates.
    Unique,
    Imported,
}

pub(super) fn symbols<'a>(data: impl ReadRef<'a>, which: Symbols) -> object::Result<Vec<String>> {
    let symbols = Header::parse(data)?.sections(LE, data)?.symbols(LE, data, elf::SHT_DYNSYM)?;
    let wanted = symbols.iter().filter(|symbol| match which {
        Symbols::Unique => symbol.st_bind() == elf::STB_GNU_UNIQUE,
        Symbols::Imported => symbol.st_shndx.get(LE) == elf::SHN_UNDEF,
    });
    let names = wanted.filter_map(|symbol| symbols.symbol_name(LE, symbol).ok());
    Ok(names.map(|name| String::from_utf8_lossy(name).into_owned()).collect())
}
