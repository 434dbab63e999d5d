//! Where the toolkit's libraries may be: in a toolkit, or in the wheels that pip installs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// The oldest major release that the backend uses.
const OLDEST: u32 = crate::version::OLDEST.major;

fn variables(names: [&str; 2]) -> impl Iterator<Item = PathBuf> {
    names.map(std::env::var_os).into_iter().flatten().map(PathBuf::from)
}

/// Where a whole toolkit may be.
pub(super) fn toolkits() -> impl Iterator<Item = PathBuf> {
    let named = variables(["CUDA_HOME", "CUDA_PATH"]).filter(|root| root.is_absolute());
    named.chain(["/usr/local/cuda".into()])
}

/// The site-packages from which this process has loaded files. A Python program may run with no environment
/// activated, and its trials and workers run a command that lies there too.
fn own_site_packages() -> BTreeSet<PathBuf> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let is_site =
        |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
    let site_of = |line: &str| {
        Some(Path::new(&line[line.find('/')?..]).ancestors().find(is_site)?.to_owned())
    };
    String::from_utf8_lossy(&maps).lines().filter_map(site_of).collect()
}

/// The files that may hold the library `name`, in the order to try them: those of `environment`
/// first, and within each group from the major release `newest` down.
pub(crate) fn candidates(name: &str, newest: u32, environment: Option<&Path>) -> Vec<PathBuf> {
    let active = own_site_packages().into_iter().chain(variables(["VIRTUAL_ENV", "CONDA_PREFIX"]));
    // The toolkit's installer for Windows puts it on PATH, which the loader is not let search.
    let path = std::env::var_os("PATH").filter(|_| cfg!(windows)).unwrap_or_default();
    let others: Vec<_> = (active.flat_map(|root| environment_folders(&root)))
        .chain(toolkits().flat_map(|root| library_folders(&root)))
        .chain(std::env::split_paths(&path))
        .collect();
    let named = environment.map(environment_folders).unwrap_or_default();

    let names = || (OLDEST..=newest).rev().map(|major| file_name(name, major));
    let mut files: Vec<_> = names().flat_map(|file| existing(&named, &file)).collect();
    for file in names() {
        // A bare name leaves the search to the loader.
        files.push(PathBuf::from(&file));
        files.extend(existing(&others, &file));
    }
    files
}

/// Relative folders are left out, since the current folder may be anyone's.
fn existing(folders: &[PathBuf], file: &str) -> Vec<PathBuf> {
    let absolute = folders.iter().filter(|folder| folder.is_absolute());
    let paths = absolute.filter_map(|folder| std::path::absolute(folder.join(file)).ok());
    paths.filter(|path| path.is_file()).collect()
}

/// Where a toolkit, a conda environment or one wheel keeps its libraries.
fn library_folders(root: &Path) -> [PathBuf; 6] {
    ["lib64", "lib", "bin", "bin/x64", "bin/x86_64", "Library/bin"].map(|folder| root.join(folder))
}

/// The folders of NVIDIA's wheels, and then the environment's own. `root` is a Python environment
/// or its site-packages.
fn environment_folders(root: &Path) -> Vec<PathBuf> {
    let pythons = entries(&root.join("lib")).into_iter().chain([root.join("Lib")]);
    let sites = pythons.flat_map(|lib| ["site-packages", "dist-packages"].map(|it| lib.join(it)));
    let wheels = sites.chain([root.to_owned()]).flat_map(|site| entries(&site.join("nvidia")));
    wheels.chain([root.to_owned()]).flat_map(|wheel| library_folders(&wheel)).collect()
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let listed = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = listed.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// What the library `name` is called in a major release.
fn file_name(name: &str, major: u32) -> String {
    match name {
        _ if !cfg!(windows) => format!("lib{name}.so.{major}"),
        "nvrtc" => format!("nvrtc64_{major}0_0.dll"),
        _ => format!("{name}64_{major}.dll"),
    }
}
