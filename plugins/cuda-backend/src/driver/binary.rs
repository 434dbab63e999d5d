//! Checks that a binary is whole: the driver is told no length, and would read past its end.

const ELF: &[u8] = b"\x7fELF\x02";
const FATBIN: &[u8] = b"\x50\xed\x55\xba";

/// Whether `image` is a cubin or a fatbin, with all that its headers point to.
pub(crate) fn is_whole(image: &[u8]) -> bool {
    end(image).is_some_and(|end| end <= image.len() as u64)
}

fn end(image: &[u8]) -> Option<u64> {
    let field = |at: u64, size: usize| {
        let bytes = image.get(usize::try_from(at).ok()?..)?.get(..size)?;
        Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    };
    if image.starts_with(FATBIN) {
        return field(6, 2)?.checked_add(field(8, 8)?);
    }
    image.starts_with(ELF).then_some(())?;
    // The tables of segments and of sections. A cubin ends in them, after its contents.
    let segments = field(32, 8)?.checked_add(field(54, 2)? * field(56, 2)?)?;
    let sections = field(40, 8)?.checked_add(field(58, 2)? * field(60, 2)?)?;
    Some(segments.max(sections).max(64))
}
