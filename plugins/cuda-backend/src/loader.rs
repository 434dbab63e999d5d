//! Opens NVIDIA's libraries. None is ever unloaded: they start threads, register exit
//! handlers and own the memory that the next generation adopts.

use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use libloading::Library;

/// Fails with the loader's words, which name the file.
#[cfg(unix)]
pub(crate) fn open(path: &Path) -> Result<ManuallyDrop<Library>, String> {
    // SAFETY: this runs the constructors of a library that is NVIDIA's by its name, or that the
    // operator chose.
    unsafe { Library::new(path) }.map(ManuallyDrop::new).map_err(|error| error.to_string())
}

/// Fails with the file's name and the loader's words. The current folder is never searched.
#[cfg(windows)]
pub(crate) fn open(path: &Path) -> Result<ManuallyDrop<Library>, String> {
    use libloading::os::windows as loader;
    // cuBLAS needs libraries that are beside it.
    let beside = if path.is_absolute() { loader::LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR } else { 0 };
    let flags = loader::LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside;
    // SAFETY: this runs the constructors of a library that is NVIDIA's by its name, or that the
    // operator chose.
    let opened = unsafe { loader::Library::load_with_flags(path, flags) };
    opened.map(|library| ManuallyDrop::new(library.into())).map_err(|error| {
        format!("{}: {}", path.display(), std::error::Error::source(&error).unwrap_or(&error))
    })
}

/// The folder of the file that holds `address`, with links resolved. `opened_as` may be a bare name.
#[cfg(unix)]
pub(crate) fn folder_of(address: *const (), _opened_as: &Path) -> Option<PathBuf> {
    use std::os::unix::ffi::OsStrExt;
    // SAFETY: zeros are a valid `Dl_info`, and on success its name is a C string, which lives as
    // long as the library.
    let file = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address.cast(), &mut found) != 0).then_some(())?;
        std::ffi::CStr::from_ptr(found.dli_fname)
    };
    let file = std::fs::canonicalize(std::ffi::OsStr::from_bytes(file.to_bytes())).ok()?;
    file.parent().map(Path::to_owned)
}

/// The folder of the file. On Windows the toolkit's libraries are found by their whole paths.
#[cfg(windows)]
pub(crate) fn folder_of(_address: *const (), opened_as: &Path) -> Option<PathBuf> {
    opened_as.parent().filter(|folder| folder.is_absolute()).map(Path::to_owned)
}

/// Defines a struct of a library's functions, each of which returns a status.
macro_rules! functions {
    ($table:ident -> $status:ty; $(fn $name:ident($($arg:ident: $type:ty),* $(,)?);)*) => {
        #[allow(non_snake_case)]
        struct $table {
            $($name: unsafe extern "C" fn($($arg: $type),*) -> $status,)*
        }

        impl $table {
            fn open(path: &std::path::Path) -> std::result::Result<Self, String> {
                let library = $crate::loader::open(path)?;
                // SAFETY: a test compares the signatures with NVIDIA's headers, and the library
                // stays loaded.
                unsafe {
                    Ok(Self {$(
                        $name: *(library.get(stringify!($name).as_bytes()))
                            .map_err(|error| error.to_string())?,
                    )*})
                }
            }
        }
    };
}
pub(crate) use functions;
