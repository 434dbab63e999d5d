//! The op `@ID@.scale/1`, which manifest.json defines. The host checks each call against that.

use hotbay_plugin_api::{Call, Result, export_op};

#[derive(serde::Deserialize)]
struct Attributes {
    factor: f32,
}

fn scale(attributes: &Attributes, call: &Call) -> Result<()> {
    let (x, mut out) = (call.input::<f32>(0)?, call.output::<f32>(1)?);
    for i in 0..x.len() {
        out[i] = attributes.factor * x[i];
    }
    Ok(())
}

export_op!(include_str!("../manifest.json"), Attributes, scale);
