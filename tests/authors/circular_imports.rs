//! The GPU backends are the examples that authors read, so each must read from the bottom up.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// For each module, the modules that it names.
type Imports = BTreeMap<String, BTreeSet<String>>;

/// The first word of each path that follows `prefix`. Braces hold several paths.
fn named_after(prefix: &str, text: &str) -> Vec<String> {
    let word = |path: &str| -> String {
        path.trim().chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect()
    };
    let paths = text.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split(';').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.map(word).collect()
}

/// The imports between the files of one folder. A file's subfolder counts as part of it, and then
/// gets its own turn. A name that is no file's belongs to the folder's parent module.
fn check(folder: &Path, prefix: &str) -> Result<(), String> {
    let sources = |folder: &Path| -> Vec<_> {
        let files = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
        files.filter(|file| file.extension().is_some_and(|it| it == "rs")).collect()
    };
    let code = |file: &Path| {
        let text = std::fs::read_to_string(file).unwrap();
        named_after(prefix, text.split("#[cfg(test)]\nmod").next().unwrap())
    };
    let mut imports = Imports::new();
    for file in sources(folder).into_iter().filter(|file| !file.ends_with("lib.rs")) {
        let parts = file.with_extension("");
        check(&parts, "super::")?;
        let all = sources(&parts).into_iter().filter(|_| prefix == "crate::").chain([file]);
        let name = parts.file_name().unwrap().to_str().unwrap().to_owned();
        let others = all.flat_map(|file| code(&file)).filter(|other| *other != name).collect();
        imports.insert(name, others);
    }
    // Takes away the modules that need none of those that are left.
    let mut done = BTreeSet::new();
    while let Some((name, _)) = imports.iter().find(|(_, needs)| needs.is_subset(&done)) {
        let name = name.clone();
        imports.remove(&name);
        done.insert(name);
    }
    if imports.is_empty() { Ok(()) } else { Err(format!("{}: {imports:?}", folder.display())) }
}

#[test]
fn no_files_of_a_gpu_backend_import_each_other_in_a_circle() {
    for backend in ["cuda-backend", "opencl"] {
        let source =
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../plugins/{backend}/src"));
        assert!(source.join("stream.rs").exists());
        assert_eq!(check(&source, "crate::"), Ok(()));
    }
}

#[test]
fn a_circle_would_be_found() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write("a.rs", "use crate::{b, c};");
    write("b.rs", "fn f() { crate::c::g() }");
    write("c.rs", "");
    assert_eq!(check(folder.path(), "crate::"), Ok(()));
    for circle in ["use crate::a::Thing;", "use crate::ThingOfTheRoot;"] {
        write("c.rs", circle);
        assert!(check(folder.path(), "crate::").is_err());
    }
}
