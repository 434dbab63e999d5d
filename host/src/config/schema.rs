//! Checks a value against a JSON Schema, and says what is wrong as a person would.

use std::path::Path;
use std::time::Duration;

use jsonschema::error::ValidationErrorKind;
use serde_json::{Map, Value};

use super::effort::{self, MOST_STEPS};
use crate::error::{Code, Error};

/// A message names at most this many problems, and this many characters of each.
const MOST_PROBLEMS: usize = 50;
const MOST_CHARACTERS: usize = 300;

/// One thing wrong with a config.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Problem {
    /// A JSON pointer; empty for the whole document.
    pub(crate) at: String,
    message: String,
}

impl Problem {
    pub(crate) fn new(at: impl Into<String>, message: impl Into<String>) -> Self {
        Self { at: at.into(), message: message.into() }
    }

    /// The pointer to `key` within `parent`. A very long one is cut, as it is only for people.
    pub(crate) fn child(parent: &str, key: &str) -> String {
        let key: String = key.chars().take(MOST_CHARACTERS).collect();
        format!("{parent}/{}", key.replace('~', "~0").replace('/', "~1"))
    }

    pub(crate) fn refusal(problems: &[Self]) -> Error {
        let line = |Self { at, message }: &Self| {
            let mut message: String = message.clone();
            if let Some((end, _)) = message.char_indices().nth(MOST_CHARACTERS) {
                message.replace_range(end.., "...");
            }
            if at.is_empty() { message } else { format!("{at}: {message}") }
        };
        let lines: Vec<_> = problems.iter().take(MOST_PROBLEMS).map(line).collect();
        let message = match problems.len() {
            1 => lines.concat(),
            count => format!("{count} problems\n  {}", lines.join("\n  ")),
        };
        Error::new(
            Code::BAD_CONFIG,
            message,
            "correct the config; `hotbay schema` prints what it may hold",
        )
    }
}

/// The option that `word` is most likely a slip for.
pub(crate) fn nearest<'a>(
    word: &str,
    options: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let word: String = word.chars().take(MOST_CHARACTERS).collect::<String>().to_lowercase();
    let score = |option: &str| {
        let option = option.to_lowercase();
        // One slip in a short word is too large a part of it for the second measure.
        if strsim::osa_distance(&word, &option) <= 1 {
            1.0
        } else {
            strsim::jaro_winkler(&word, &option)
        }
    };
    let scored = options.into_iter().map(|option| (score(option), option));
    scored
        .filter(|(score, _)| *score > 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, option)| option)
}

/// A schema that is known to be valid, and to refer to nothing outside itself.
#[derive(Debug)]
pub(crate) struct Schema {
    root: Value,
    validator: jsonschema::Validator,
}

impl Schema {
    pub(crate) fn new(root: &Value) -> Result<Self, String> {
        if let Some(target) = outside_reference(root) {
            return Err(format!(
                "it refers to {target}, and only references that start with # are followed"
            ));
        }
        if !effort::is_modest(root) {
            return Err(format!("its references come to more than {MOST_STEPS} steps"));
        }
        let mut options = jsonschema::options().offline();
        if root.get("$schema").is_none() {
            // Named, so that a schema keeps its meaning when the library's default moves on.
            options = options.with_draft(jsonschema::Draft::Draft202012);
        }
        let validator = options.build(root);
        let validator = validator
            .map_err(|error| format!("at {:?}, {error}", error.instance_path().as_str()))?;
        Ok(Self { root: root.clone(), validator })
    }

    /// Gives `timeout` to each absent setting whose format is "hotbay-timeout".
    pub(crate) fn fill_timeouts(&self, config: &mut Value, timeout: Duration) {
        for (key, part) in self.root["properties"].as_object().into_iter().flatten() {
            if let Some(config) =
                config.as_object_mut().filter(|_| part["format"] == "hotbay-timeout")
            {
                config.entry(key).or_insert(timeout.as_secs_f64().into());
            }
        }
    }

    /// Fills in defaults, starts relative paths at `base`, and lists what is then wrong.
    /// `at` is where `value` stands in the config.
    pub(crate) fn apply(&self, value: &mut Value, base: &Path, at: &str) -> Vec<Problem> {
        let mut completion =
            Completion { root: &self.root, base, steps_left: MOST_STEPS, has_lost_path: false };
        completion.visit(&self.root, value, 0);
        if completion.has_lost_path {
            let message = "a relative path would start at a folder whose name is not UTF-8, which \
                           JSON cannot hold; give an absolute path";
            return vec![Problem::new(at, message)];
        }
        if !effort::is_modest_for(&self.root, value) {
            let message =
                format!("checking it against its schema would take more than {MOST_STEPS} steps");
            return vec![Problem::new(at, message)];
        }
        self.validator.iter_errors(value).flat_map(|error| self.explain(&error, at)).collect()
    }

    fn explain(&self, error: &jsonschema::ValidationError<'_>, at: &str) -> Vec<Problem> {
        let at = format!("{at}{}", error.instance_path().as_str());
        let (parent, _) = error.schema_path().as_str().rsplit_once('/').unwrap_or_default();
        let schema = self.root.pointer(parent).unwrap_or(&Value::Null);
        let hint = |word: &str, options: &[&str]| match nearest(word, options.iter().copied()) {
            Some(option) => format!("did you mean \"{option}\"?"),
            None if options.is_empty() => "none is allowed here".to_owned(),
            None => format!("the choices are {}", options.join(", ")),
        };
        let unknown = |key: &String| {
            let known = schema["properties"].as_object().into_iter().flat_map(Map::keys);
            let known: Vec<_> = known.map(String::as_str).collect();
            Problem::new(Problem::child(&at, key), format!("unknown key; {}", hint(key, &known)))
        };
        let branches =
            ["oneOf", "anyOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
        let listed = schema["enum"]
            .as_array()
            .into_iter()
            .flatten()
            .chain(branches.map(|branch| &branch["const"]));
        let choices: Vec<_> = listed.filter_map(Value::as_str).collect();
        match (error.kind(), error.instance().as_str()) {
            (
                ValidationErrorKind::AdditionalProperties { unexpected }
                | ValidationErrorKind::UnevaluatedProperties { unexpected },
                _,
            ) => unexpected.iter().map(unknown).collect(),
            (_, Some(word)) if !choices.is_empty() => {
                vec![Problem::new(
                    &at,
                    format!("{word:?} is not allowed; {}", hint(word, &choices)),
                )]
            }
            _ => vec![Problem::new(&at, error.to_string())],
        }
    }
}

/// A walk over a value and the parts of its schema that always apply to it.
struct Completion<'a> {
    root: &'a Value,
    base: &'a Path,
    /// References may form a cycle, so the walk stops when these are used up.
    steps_left: usize,
    has_lost_path: bool,
}

impl Completion<'_> {
    fn visit(&mut self, schema: &Value, value: &mut Value, depth: usize) {
        if depth > super::MOST_DEPTH || self.steps_left == 0 || !schema.is_object() {
            return;
        }
        self.steps_left -= 1;
        let target =
            schema["$ref"].as_str().and_then(|to| self.root.pointer(to.strip_prefix('#')?));
        for part in target.into_iter().chain(schema["allOf"].as_array().into_iter().flatten()) {
            self.visit(part, value, depth + 1);
        }
        match value {
            Value::String(path) if schema["format"] == "path" && !path.is_empty() => {
                match self.base.join(&*path).into_os_string().into_string() {
                    Ok(whole) => *path = whole,
                    Err(_) => self.has_lost_path = true,
                }
            }
            Value::Array(items) => {
                items.iter_mut().for_each(|item| self.visit(&schema["items"], item, depth + 1));
            }
            Value::Object(map) => {
                for (key, part) in schema["properties"].as_object().into_iter().flatten() {
                    if let (false, Some(default)) = (map.contains_key(key), part.get("default")) {
                        self.steps_left =
                            self.steps_left.saturating_sub(default.to_string().len() / 64);
                        map.insert(key.clone(), default.clone());
                    }
                }
                for (key, item) in map {
                    let part =
                        schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]);
                    self.visit(part, item, depth + 1);
                }
            }
            _ => {}
        }
    }
}

fn outside_reference(schema: &Value) -> Option<&str> {
    match schema {
        Value::Array(items) => items.iter().find_map(outside_reference),
        Value::Object(map) => {
            map.iter().find_map(|(key, value)| match (key.as_str(), value.as_str()) {
                ("$ref" | "$dynamicRef" | "$recursiveRef", Some(target))
                    if !target.starts_with('#') =>
                {
                    Some(target)
                }
                _ => outside_reference(value),
            })
        }
        _ => None,
    }
}
