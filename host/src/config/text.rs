//! JSON as people save it: in any Unicode encoding, with comments and trailing commas.

use jsonc_parser::{CollectOptions, ParseOptions, ast, parse_to_ast};
use serde_json::{Map, Value};

use super::Problem;

/// How deep arrays and objects may nest, in a config or a manifest.
pub(crate) const MOST_DEPTH: usize = 64;

/// Text from UTF-8 or UTF-16, without its byte order mark. JSON starts with an ASCII character,
/// so a zero among the first two bytes shows UTF-16 even without the mark.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let units: Vec<_> = pairs.iter().map(|&pair| unit(pair)).collect();
        String::from_utf16(&units)
            .ok()
            .filter(|_| odd.is_empty())
            .ok_or("it is not valid UTF-16".to_owned())
    };
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err("it is UTF-32; save it as UTF-8".into());
        }
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let valid = &bytes[..error.utf8_error().valid_up_to()];
            let line = valid.split(|&byte| byte == b'\n').count();
            format!("line {line} is not UTF-8; save the file as UTF-8")
        })?,
    };
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The document, and its repeated keys. One with no value at all is an empty object.
pub(super) fn parse(bytes: &[u8]) -> Result<(Value, Vec<Problem>), Problem> {
    let text = decode(bytes).map_err(|reason| Problem::new("", reason))?;
    // A comment ends with its line, however the editor ends lines.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let options = ParseOptions {
        allow_comments: true,
        allow_trailing_commas: true,
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        allow_hexadecimal_numbers: false,
        allow_unary_plus_numbers: false,
        allow_bare_decimal_point_numbers: false,
        allow_non_finite_numbers: false,
        allow_extended_string_escapes: false,
    };
    let parsed = parse_to_ast(&text, &CollectOptions::default(), &options)
        .map_err(|error| Problem::new("", format!("it is not JSON: {error}")))?;
    let mut problems = Vec::new();
    let value = match parsed.value {
        Some(value) => convert(value, "", 1, &mut problems)?,
        None => Value::Object(Map::new()),
    };
    Ok((value, problems))
}

fn convert(
    node: ast::Value<'_>,
    at: &str,
    depth: usize,
    problems: &mut Vec<Problem>,
) -> Result<Value, Problem> {
    Ok(match node {
        ast::Value::Array(_) | ast::Value::Object(_) if depth > MOST_DEPTH => {
            return Err(Problem::new("", format!("it nests more than {MOST_DEPTH} deep")));
        }
        ast::Value::NullKeyword(_) => Value::Null,
        ast::Value::BooleanLit(flag) => flag.value.into(),
        ast::Value::StringLit(text) => text.value.into_owned().into(),
        ast::Value::NumberLit(number) => {
            let value: Value = serde_json::from_str(number.value).map_err(|_| {
                Problem::new(at, format!("{} is not a usable number", number.value))
            })?;
            // JSON Schema takes 2.0 for an integer, so those who read the value must too.
            let whole =
                value.as_f64().filter(|n| value.is_f64() && n.fract() == 0.0 && n.abs() < 9e15);
            whole.map_or(value, |whole| (whole as i64).into())
        }
        ast::Value::Array(array) => {
            let items = array.elements.into_iter().enumerate();
            let items = items.map(|(index, item)| {
                convert(item, &Problem::child(at, &index.to_string()), depth + 1, problems)
            });
            Value::Array(items.collect::<Result<_, _>>()?)
        }
        ast::Value::Object(object) => {
            let mut map = Map::new();
            for property in object.properties {
                let key = property.name.into_string();
                let at = Problem::child(at, &key);
                if map.insert(key, convert(property.value, &at, depth + 1, problems)?).is_some() {
                    problems.push(Problem::new(at, "this key is repeated; keep one"));
                }
            }
            Value::Object(map)
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn documents() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            ".{0,8}".prop_map(Value::from),
        ];
        let tree = leaf.prop_recursive(4, 32, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::btree_map(".{0,4}", inner, 0..4)
                    .prop_map(|map| map.into_iter().collect()),
            ]
        });
        tree.prop_map(|value| serde_json::json!({ "key": value }))
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn every_encoding_reads_the_same(value in documents(), mark in any::<bool>()) {
            let text = format!("{}// note\r\n{value:#}", if mark { "\u{feff}" } else { "" });
            let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
            for bytes in [text.as_bytes(), &utf16(u16::to_le_bytes), &utf16(u16::to_be_bytes)] {
                prop_assert_eq!(parse(bytes), Ok((value.clone(), Vec::new())));
            }
        }

        #[test]
        fn a_cut_off_document_is_refused(value in documents(), cut in any::<prop::sample::Index>()) {
            let text = value.to_string();
            prop_assert!(parse(&text.as_bytes()[..1 + cut.index(text.len() - 1)]).is_err());
        }
    }
}
