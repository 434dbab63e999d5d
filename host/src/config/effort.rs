//! Bounds the work of checking a value against a schema, before that work is begun.
//!
//! References let a small schema apply one of its parts any number of times, and the validator has no
//! limit of its own. The count here is an upper bound: it takes every branch.

use serde_json::Value;

/// The most times that parts of a schema may be applied, beyond a few times for each part of a value.
pub(super) const MOST_STEPS: usize = 100_000;
const STEPS_FOR_EACH_PART: usize = 16;
/// The longest chain of parts, each applied by the one before.
const LONGEST_CHAIN: usize = 512;

/// Keywords whose schemas apply to the value itself, and those whose schemas apply to its parts.
const IN_PLACE: [&str; 7] = ["allOf", "anyOf", "oneOf", "not", "if", "then", "else"];
const IN_PLACE_BY_KEY: [&str; 2] = ["dependentSchemas", "dependencies"];
const FOR_EVERY_PART: [&str; 6] = [
    "additionalItems",
    "contains",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "items",
];

struct Count<'a> {
    /// Every object within the schema. A reference may lead to any of them.
    objects: Vec<&'a Value>,
    /// The root, and the parts that have an `$id` and so count as roots for the references in them.
    roots: Vec<&'a Value>,
    /// The parts that are being applied, each with its value.
    chain: Vec<(&'a Value, *const Value)>,
    steps_left: usize,
}

fn parts(value: &Value) -> impl Iterator<Item = &Value> {
    value
        .as_array()
        .into_iter()
        .flatten()
        .chain(value.as_object().into_iter().flat_map(|it| it.values()))
}

/// `value` and all that is within it.
fn all_within(value: &Value) -> Vec<&Value> {
    let (mut all, mut next) = (vec![value], 0);
    while let Some(&value) = all.get(next) {
        all.extend(parts(value));
        next += 1;
    }
    all
}

/// Whether no part of the schema comes to too many steps even for the simplest value.
pub(super) fn is_modest(schema: &Value) -> bool {
    let mut count = Count::new(schema, schema);
    count.objects.clone().into_iter().all(|part| count.apply(part, &Value::Null).is_some())
}

pub(super) fn is_modest_for(schema: &Value, value: &Value) -> bool {
    Count::new(schema, value).apply(schema, value).is_some()
}

impl<'a> Count<'a> {
    /// The allowance grows with the size of `input`.
    fn new(schema: &'a Value, input: &Value) -> Self {
        let objects: Vec<_> = all_within(schema).into_iter().filter(|it| it.is_object()).collect();
        let has_id = |part: &&Value| part["$id"].is_string() || part["id"].is_string();
        let roots = [schema].into_iter().chain(objects.iter().skip(1).copied().filter(has_id));
        let steps_left = MOST_STEPS + STEPS_FOR_EACH_PART * all_within(input).len();
        Self { roots: roots.collect(), objects, chain: Vec::new(), steps_left }
    }

    fn take(&mut self, steps: usize) -> Option<()> {
        self.steps_left = self.steps_left.checked_sub(steps)?;
        Some(())
    }

    /// Every part that the references of `schema` may lead to.
    fn targets(&mut self, schema: &Value) -> Option<Vec<&'a Value>> {
        let mut targets = Vec::new();
        for key in ["$ref", "$dynamicRef", "$recursiveRef"] {
            let Some(to) = schema[key].as_str().and_then(|to| to.strip_prefix('#')) else {
                continue;
            };
            let to = percent_encoding::percent_decode_str(to).decode_utf8_lossy();
            if to.is_empty() || to.starts_with('/') {
                self.take(self.roots.len() / STEPS_FOR_EACH_PART)?;
                targets.extend(self.roots.iter().filter_map(|root| root.pointer(&to)));
                continue;
            }
            self.take(self.objects.len() / STEPS_FOR_EACH_PART)?;
            let is_named = |part: &&Value| {
                let names =
                    ["$anchor", "$dynamicAnchor", "$id", "id"].map(|key| part[key].as_str());
                names.into_iter().flatten().any(|name| name.trim_start_matches('#') == to)
            };
            targets.extend(self.objects.iter().copied().filter(is_named));
        }
        Some(targets)
    }

    /// Returns nothing once a limit is passed.
    fn apply(&mut self, schema: &'a Value, value: &Value) -> Option<()> {
        self.take(1)?;
        let is_this =
            |&(part, at): &(&Value, _)| std::ptr::eq(part, schema) && std::ptr::eq(at, value);
        if !schema.is_object() || self.chain.iter().any(is_this) {
            return Some(());
        }
        (self.chain.len() < LONGEST_CHAIN).then_some(())?;
        self.chain.push((schema, value));
        let listed = |key| {
            schema.get(key).into_iter().flat_map(|it: &'a Value| {
                it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice)
            })
        };
        let by_key = IN_PLACE_BY_KEY.into_iter().flat_map(|key| parts(&schema[key]));
        let in_place: Vec<_> = IN_PLACE.into_iter().flat_map(listed).chain(by_key).collect();
        // To know what is left unevaluated, the validator goes through the other keywords again.
        let looks_again = ["unevaluatedItems", "unevaluatedProperties"].map(|key| schema.get(key));
        let targets = self.targets(schema)?;
        for _ in 0..=looks_again.iter().flatten().count() {
            in_place.iter().chain(&targets).try_for_each(|part| self.apply(part, value))?;
            let for_all = FOR_EVERY_PART.into_iter().filter_map(|key| schema.get(key));
            let for_all: Vec<_> = for_all.chain(parts(&schema["patternProperties"])).collect();
            for (key, item) in value.as_object().into_iter().flatten() {
                let own = schema["properties"].get(key).or(schema.get("additionalProperties"));
                for_all.iter().copied().chain(own).try_for_each(|part| self.apply(part, item))?;
            }
            for (index, item) in value.as_array().into_iter().flatten().enumerate() {
                let own = ["prefixItems", "items"].map(|key| schema[key].get(index));
                let mut all = for_all.iter().copied().chain(own.into_iter().flatten());
                all.try_for_each(|part| self.apply(part, item))?;
            }
        }
        self.chain.pop();
        Some(())
    }
}
