//! NumPy's `.npy` files.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use hotbay::{Code, DataType, Error, Result};
use npyz::{DType, Endianness, NpyHeader, Order};
use tempfile::NamedTempFile;

use super::array::{Array, count};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit on a header's text, and the most bytes that come before that text.
const MOST_TEXT_BYTES: usize = 10_000;
const LONGEST_PREAMBLE: usize = 12;

/// NumPy's name for a type, without its byte order. It has none for bf16.
fn type_code(data_type: DataType) -> String {
    format!("{}{}", &data_type.name()[..1], data_type.size())
}

pub fn read(path: &Path) -> Result<Array> {
    let name = path.display().to_string();
    let refuse =
        |code, reason: String, help: &str| Error::new(code, format!("{name}: {reason}"), help);
    let unreadable = |error: io::Error| {
        refuse(Code::UNREADABLE, error.to_string(), "check the path and its permissions")
    };
    let truncated = || refuse(Code::TRUNCATED, "it is cut off".to_owned(), "save or copy it again");
    let invalid =
        |reason: String| refuse(Code::INVALID_ARGUMENT, reason, "write it with `numpy.save`");

    let mut file = File::open(path).map_err(unreadable)?;
    let mut start = Vec::new();
    (&mut file)
        .take((LONGEST_PREAMBLE + MOST_TEXT_BYTES) as u64)
        .read_to_end(&mut start)
        .map_err(unreadable)?;
    let (preamble, text_len) = match start.strip_prefix(MAGIC) {
        Some(&[1, _, a, b, ..]) => (10, u16::from_le_bytes([a, b]) as usize),
        Some(&[2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        Some(&[version @ (0 | 4..), ..]) => {
            return Err(invalid(format!("its format, version {version}, is unknown")));
        }
        None if start.starts_with(b"PK") => {
            return Err(invalid("it is an .npz archive, not one array".to_owned()));
        }
        None if !MAGIC.starts_with(&start) => {
            return Err(invalid("it is not an .npy file".to_owned()));
        }
        _ => return Err(truncated()),
    };
    if text_len > MOST_TEXT_BYTES {
        return Err(invalid(format!(
            "its header is implausibly long: over {MOST_TEXT_BYTES} bytes"
        )));
    }
    let header_len = preamble + text_len;
    let (header, rest) = start.split_at_mut_checked(header_len).ok_or_else(truncated)?;
    drop_python_2_marks(&mut header[preamble..]);
    let header = parse_header(header)
        .map_err(|reason| invalid(format!("its header cannot be read: {reason}")))?;

    let plain = if let DType::Plain(plain) = header.dtype() { Some(plain) } else { None };
    let known = plain.and_then(|plain| {
        let is_it = |data_type: &&DataType| type_code(**data_type) == plain.to_string()[1..];
        Some((
            *DataType::ALL.iter().filter(|&&known| known != DataType::Bf16).find(is_it)?,
            plain.endianness(),
        ))
    });
    let (data_type, order) = known.ok_or_else(|| {
        let what = if header.uses_pickled_array() {
            "Python objects".to_owned()
        } else {
            format!("the dtype {}", header.dtype().descr())
        };
        refuse(
            Code::UNSUPPORTED,
            format!("it holds {what}"),
            "save floats or integers, such as `x.astype('float32')`",
        )
    })?;

    let mut shape: Vec<_> = header.shape().iter().map(|&size| size as usize).collect();
    // Before allocating what a damaged header asks for.
    let needed =
        count(&shape).and_then(|len| len.checked_mul(data_type.size())?.checked_add(header_len));
    if file
        .metadata()
        .is_ok_and(|file| file.is_file() && needed.is_none_or(|needed| needed as u64 > file.len()))
    {
        return Err(truncated());
    }
    let is_fortran = header.order() == Order::Fortran;
    if is_fortran {
        shape.reverse();
    }
    let mut array = Array::zeros(&name, data_type, shape)?;
    let filled = (&*rest).chain(file).read_exact(array.bytes_mut());
    filled.map_err(|error| {
        if error.kind() == io::ErrorKind::UnexpectedEof { truncated() } else { unreadable(error) }
    })?;
    if order != Endianness::of_machine() {
        array.bytes_mut().chunks_exact_mut(data_type.size()).for_each(<[u8]>::reverse);
    }
    if is_fortran { array.transposed() } else { Ok(array) }
}

/// Python 2 wrote some integers as `2L`, and some strings as `u'<f4'`. NumPy still reads those.
fn drop_python_2_marks(text: &mut [u8]) {
    let mut is_quoted = false;
    for at in 0..text.len() {
        let (before, after) = (text[..at].last(), text.get(at + 1));
        match text[at] {
            b'\'' | b'"' => is_quoted = !is_quoted,
            b'L' if !is_quoted && before.is_some_and(u8::is_ascii_digit) => text[at] = b' ',
            b'u' if !is_quoted && after == Some(&b'\'') => text[at] = b' ',
            _ => {}
        }
    }
}

fn parse_header(bytes: &[u8]) -> Result<NpyHeader, String> {
    // The parser's time is exponential in the nesting, and no plain array's header nests.
    let brackets = || bytes.iter().skip(12).filter(|byte| b"([{}])".contains(byte));
    let depths = brackets().scan(0, |depth, bracket| {
        *depth += if b"([{".contains(bracket) { 1 } else { -1 };
        Some(*depth)
    });
    if brackets().count() > 16 || depths.max() > Some(2) {
        return Err("it describes records, not numbers".to_owned());
    }
    // The parser multiplies the sizes unchecked.
    let text = String::from_utf8_lossy(&bytes[bytes.len().min(10)..]).into_owned();
    let numbers = text.split(|c: char| !c.is_ascii_digit()).filter_map(|run| run.parse().ok());
    if count(&numbers.filter(|&number| number > 0).collect::<Vec<_>>()).is_none() {
        return Err("its shape overflows".to_owned());
    }
    NpyHeader::from_reader(bytes)
        .map_err(|error| error.to_string().lines().next().unwrap_or_default().to_owned())
}

/// Where the result goes. Opening it early finds a bad path before the work is done.
pub struct Destination {
    path: PathBuf,
    /// Renamed over `path` when whole. A pipe or a device is written to directly.
    draft: Option<NamedTempFile>,
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    // The cause's own text may name the temporary file, which would only confuse.
    let message = format!("{} cannot be written: {}", path.display(), error.kind());
    Error::new(Code::UNAVAILABLE, message, "check that its folder exists, is writable and has room")
}

impl Destination {
    pub fn open(path: &Path) -> Result<Self> {
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|file| !file.is_file()) {
            return Ok(Self { path: path.to_owned(), draft: None });
        }
        // A link is written through, not replaced.
        let real = fs::canonicalize(path)
            .or_else(|_| std::path::absolute(path))
            .map_err(|error| unwritable(path, &error))?;
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let draft = builder
            .prefix(".hotbay-")
            .tempfile_in(real.parent().unwrap_or(&real))
            .and_then(|draft| {
                existing
                    .map_or(Ok(()), |file| draft.as_file().set_permissions(file.permissions()))
                    .map(|()| draft)
            });
        Ok(Self { draft: Some(draft.map_err(|error| unwritable(path, &error))?), path: real })
    }

    pub fn write(self, array: &Array) -> Result<()> {
        let order =
            if array.data_type.size() == 1 { "|" } else { Endianness::of_machine().to_str() };
        let shape: String = array.shape.iter().map(|size| format!("{size},")).collect();
        let mut header = format!(
            "{{'descr': '{order}{}', 'fortran_order': False, 'shape': ({shape}), }}",
            type_code(array.data_type)
        );
        // The data starts at a multiple of 64 bytes.
        let len = (10 + header.len() + 1).next_multiple_of(64) - 10;
        header = format!("{header:0$}\n", len - 1);
        let parts = [MAGIC, &[1, 0], &(len as u16).to_le_bytes(), header.as_bytes(), array.bytes()];
        let write = |mut file: &File| parts.iter().try_for_each(|part| file.write_all(part));
        let written = match self.draft {
            Some(draft) => write(draft.as_file())
                .and_then(|()| draft.as_file().sync_all())
                .and_then(|()| Ok(draft.persist(&self.path).map(drop)?)),
            None => File::create(&self.path).and_then(|file| write(&file)),
        };
        written.map_err(|error| unwritable(&self.path, &error))
    }
}
