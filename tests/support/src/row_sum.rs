//! Builds of the op plugin in `row_sum.c`, and calls of its op.

use hotbay::{NamedOp, Stream, args};
use serde_json::{Value, json};

use crate::CPlugin;

/// One build of `row_sum.c`.
#[derive(Clone)]
#[must_use]
pub struct RowSum {
    manifest: Value,
    prologue: String,
}

impl RowSum {
    /// The op that every build defines.
    pub const OP: &str = "test.row_sum/1";

    /// Version `1.<minor>.0` of the plugin `id`.
    pub fn new(id: &str, minor: u64) -> Self {
        let definition = json!({
            "name": Self::OP,
            "operands": [
                { "name": "x", "role": "input", "type": "f32", "shape": ["m", "k"] },
                { "name": "out", "role": "output", "type": "f32", "shape": ["m"] },
            ],
            "attributes": { "additionalProperties": false, "properties": { "scale": { "type": "number", "default": 1 } } },
            "examples": [{ "attributes": { "scale": 2 }, "given": { "x": [[1, 2, 3], [4, 5, 6]] }, "expected": { "out": [12, 30] } }],
        });
        let version = format!("1.{minor}.0");
        let manifest = json!({ "abi": 1, "id": id, "version": version, "op_memory": "host", "named_ops": [definition] });
        Self { manifest, prologue: String::new() }
    }

    /// Sets the part of the manifest at a JSON pointer, whose parent must exist.
    pub fn set(mut self, pointer: &str, value: Value) -> Self {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        self.manifest.pointer_mut(parent).unwrap()[key] = value;
        self
    }

    /// Sets one of the file's macros.
    pub fn define(mut self, name: &str, statements: &str) -> Self {
        self.prologue += &format!("#define {name} {}\n", statements.replace('\n', " "));
        self
    }

    /// The plugin file.
    pub fn bytes(&self) -> Vec<u8> {
        let manifest = Value::from(self.manifest.to_string());
        let source =
            format!("{}#define MANIFEST {manifest}\n{}", self.prologue, include_str!("row_sum.c"));
        CPlugin::library(
            &source,
            &["-I", concat!(env!("CARGO_MANIFEST_DIR"), "/../../plugin-api/include"), "-lm"],
        )
    }

    /// Calls the op on `m` rows of `k` ones, and returns the first result.
    pub fn call(stream: &Stream, op: &NamedOp, [m, k]: [usize; 2]) -> hotbay::Result<f32> {
        let (x, mut out) = (stream.upload(&vec![1.0_f32; m * k])?, stream.alloc::<f32>(m)?);
        stream.call(op, args![x.shaped([m, k])?, &mut out])?;
        Ok(stream.download(&out)?[0])
    }
}
