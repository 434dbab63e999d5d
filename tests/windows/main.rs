//! The Windows build, driven from Linux under Wine. `.ci/windows` builds it and runs these.

mod authors;
mod bad_files;
mod bundles;
mod computing;
mod deployment;
mod wine;

use serde_json::Value;

/// The entry of `hotbay list` for the file called `name`.
#[track_caller]
fn listed<'a>(list: &'a Value, name: &str) -> &'a Value {
    let is_it = |file: &&Value| is_about(file, name);
    list.as_array().unwrap().iter().find(is_it).unwrap_or_else(|| panic!("no {name} in {list:#}"))
}

fn is_about(holder: &Value, name: &str) -> bool {
    holder["path"].as_str().is_some_and(|path| path.ends_with(&format!("\\{name}")))
}

#[track_caller]
fn assert_error(holder: &Value, code: &str, words: &str) {
    let error = &holder["error"];
    assert!(error["code"] == code && error.to_string().contains(words), "{holder:#}");
}
