//! The cost of one call of a named op that does next to nothing: it scales one element.

use hotbay::plugin_api::{self, Call, NamedOps, OpPlugin, PlanRequest};
use hotbay::{Result, args};

use super::calls::{BATCH, per_call};
use super::{Figure, Setting, clock, ensure_right};

/// It is compiled into the command, and is reached through the same tables as a file would be.
struct Double;

impl OpPlugin for Double {
    const MANIFEST: &'static str = r#"{
        "abi": 1, "id": "hotbay-bench", "version": "1.0.0", "op_memory": "host",
        "named_ops": [{
            "name": "hotbay-bench.double/1",
            "operands": [
                {"name": "x", "role": "input", "type": "f32", "shape": ["n"]},
                {"name": "out", "role": "output", "type": "f32", "shape": ["n"]}
            ],
            "examples": [{"given": {"x": [1, 2]}, "expected": {"out": [2, 4]}}]
        }]
    }"#;
    type Config = serde_json::Value;

    fn initialize(_: Self::Config) -> plugin_api::Result<Self> {
        Ok(Self)
    }
}

impl NamedOps for Double {
    type Plan = ();

    fn prepare(&self, _: &PlanRequest) -> plugin_api::Result<()> {
        Ok(())
    }

    fn call(&self, (): &(), call: &Call) -> plugin_api::Result<()> {
        let (x, mut out) = (call.input::<f32>(0)?, call.output::<f32>(1)?);
        for i in 0..x.len() {
            out[i] = 2.0 * x[i];
        }
        Ok(())
    }
}

pub fn call(Setting { host, stream, .. }: &Setting) -> Result<Figure> {
    if host.ops().iter().all(|op| op.name != "hotbay-bench.double/1") {
        host.accelerators().register_ops::<Double>()?;
    }
    let op = stream.context().op("hotbay-bench.double/1", serde_json::Value::Null)?;
    let (x, mut out) = (stream.upload(&[1.25_f32])?, stream.alloc_zeroed::<f32>(1)?);
    let median =
        clock::median(|| (0..BATCH).try_for_each(|_| stream.call(&op, args![&x, &mut out])))?;
    ensure_right(stream.download(&out)? == [2.5], "the product is wrong").map(|()| per_call(median))
}
