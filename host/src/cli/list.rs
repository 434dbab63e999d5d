//! `hotbay list`.

use hotbay::{Builder, FileStatus};

use crate::Outcome;
use crate::output::{Output, or_dash, row};

pub fn run(builder: Builder, out: &Output) -> Outcome {
    let host = builder.start()?;
    let initialized = host.accelerators().initialize();
    let files = host.status().files;
    if out.json {
        out.document(&files);
    } else {
        print(&files, "", out);
    }
    initialized.map(|()| true)
}

pub fn print(files: &[FileStatus], indent: &str, out: &Output) {
    let of = |file: &FileStatus| {
        let path = file
            .path
            .as_ref()
            .map_or_else(|| "(built in)".to_owned(), |path| path.display().to_string());
        let hash = file.sha256.as_ref().map(|hash| &hash[..12]);
        row([
            &or_dash(file.id.as_ref()),
            &or_dash(file.version.as_ref()),
            &file.state,
            &or_dash(hash),
            &path,
        ])
    };
    out.table(
        indent,
        [row([&"ID", &"VERSION", &"STATE", &"SHA256", &"FILE"])]
            .into_iter()
            .chain(files.iter().map(of)),
    );
    for error in files.iter().filter_map(|file| file.error.as_ref()) {
        out.line("");
        out.lines(indent, &format!("{}: {error:#}", error.code()));
    }
}
