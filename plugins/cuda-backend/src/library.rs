//! Finds and opens NVIDIA's libraries. None is ever unloaded: they start threads, register exit
//! handlers and own the memory that the next generation adopts.

use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::driver::Version;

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

/// The files that may hold the toolkit's library `name` in a release that the driver can run,
/// newest first.
pub(crate) fn candidates(name: &str, driver: Version) -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os);
    let roots = named.map(PathBuf::from).chain(["/usr/local/cuda".into()]);
    // The toolkit's installer for Windows puts it on PATH, which `open` does not search.
    let path = std::env::var_os("PATH").filter(|_| cfg!(windows)).unwrap_or_default();
    let folders: Vec<_> = roots
        .flat_map(|root| ["lib64", "lib", "bin", "bin/x64"].map(|folder| root.join(folder)))
        .chain(std::env::split_paths(&path))
        .filter_map(|folder| folder.is_absolute().then(|| std::path::absolute(folder).ok())?)
        .collect();
    let mut files = Vec::new();
    for major in (12..=driver.major).rev() {
        let file = file_name(name, major);
        // A bare name leaves the search to the loader.
        files.push(PathBuf::from(&file));
        files.extend(folders.iter().map(|folder| folder.join(&file)).filter(|path| path.is_file()));
    }
    files
}

/// What the toolkit's library `name` is called in a major release.
pub(crate) fn file_name(name: &str, major: u32) -> String {
    match name {
        _ if !cfg!(windows) => format!("lib{name}.so.{major}"),
        "nvrtc" => format!("nvrtc64_{major}0_0.dll"),
        _ => format!("{name}64_{major}.dll"),
    }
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
                let library = $crate::library::open(path)?;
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
