//! A program and an op plugin on what hotbay 1.1 added to the Rust API. It must compile and pass as it stands.

use std::path::Path;
use std::sync::Arc;

use hotbay::plugin_api::{self as sdk, Call, NamedOps, OpPlugin, PlanRequest};
use hotbay::serde_json::json;
use hotbay::{
    Arg, Builder, Code, DataType, Frozen, MappedFile, NamedOp, OpListing, OpMemory, OpStatus,
    OperandShape, Result, args,
};

/// `out = factor * x + first + bias`, by way of its workspace.
struct Affine;

impl OpPlugin for Affine {
    const MANIFEST: &'static str = r#"{
        "abi": 1, "id": "affine", "version": "1.0.0", "op_memory": "host", "op_priority": 2,
        "named_ops": [{
            "name": "frozen.affine/1",
            "types": {"T": ["f32"]},
            "operands": [
                {"name": "x", "role": "input", "type": "T", "shape": ["m", "n"]},
                {"name": "bias", "role": "input", "type": "T", "shape": ["n"], "optional": true},
                {"name": "out", "role": "output", "type": "T", "shape": ["m", "n"]}
            ],
            "scalars": [{"name": "factor", "type": "f64"}, {"name": "first", "type": "i64", "min": 0, "max": "n"}],
            "constraints": ["n >= 1"],
            "tolerance": {"f32": 1e-5},
            "examples": [{"given": {"x": [[1, 2]], "factor": 2, "first": 1}, "expected": {"out": [[3, 5]]}}]
        }]}"#;
    type Config = hotbay::serde_json::Value;

    fn initialize(_: Self::Config) -> sdk::Result<Self> {
        Ok(Self)
    }
}

impl NamedOps for Affine {
    type Plan = ();

    fn prepare(&self, _: &PlanRequest) -> sdk::Result<()> {
        Ok(())
    }

    fn workspace(&self, (): &(), call: &Call) -> sdk::Result<usize> {
        Ok(call.operand(0).map_or(0, |x| 4 * x.shape::<2>()[1]))
    }

    fn call(&self, (): &(), call: &Call) -> sdk::Result<()> {
        let (x, shifts) = (call.input::<f32>(0)?, call.workspace::<f32>()?);
        assert_eq!((call.stream(), call.workspace_address()), (0, shifts.as_ptr() as u64));
        let bias = call.operand(1).map(|_| call.input::<f32>(1)).transpose()?;
        let ([_, n], factor) = (x.shape(), call.real(0) as f32);
        for col in 0..n {
            shifts[col] = call.integer(1) as f32 + bias.as_ref().map_or(0.0, |bias| bias[col]);
        }
        call.parallel_over(&mut call.output::<f32>(2)?, |row, mut out| {
            for col in 0..n {
                out[col] = factor * x[[row, col]] + shifts[col];
            }
            Ok(())
        })
    }
}

/// `file` holds the f32s 1 and 2.
pub fn run(builder: Builder, file: &Path) -> Result<()> {
    let builder = builder.isolate(false).remember_crashes(false);
    let host = builder.check(|candidate| Ok(candidate.create_stream().map(drop)?)).start()?;
    let device = host.accelerators().by_id("cpu:0")?;
    let (context, name) = (device.create_context()?, "frozen.affine/1");
    let (stream, watched) = (context.create_stream()?, context.watch_op(name, json!({})));
    assert!(watched.get()?.is_none());
    host.accelerators().register_ops::<Affine>()?;
    let op: NamedOp = watched.get()?.expect("it is provided now");
    assert_eq!((op.name(), op.providers()), (name, vec!["affine".to_owned()]));

    let listing: OpListing =
        host.ops().into_iter().find(|it| it.name == name).expect("it is listed");
    let provider = &listing.providers[0];
    assert_eq!((&*provider.plugin, provider.memory), ("affine", Some(OpMemory::Host)));
    assert_eq!((provider.priority, provider.last_resort), (2, false));
    assert!(listing.definition["name"] == name && listing.signature.contains("bias"));
    let shapes = op.shapes(&[Some((DataType::F32, &[2, 2])), None, None])?;
    let OperandShape { data_type, shape, indices_below, .. } =
        shapes[2].clone().expect("an output");
    assert_eq!((data_type, shape, indices_below), (DataType::F32, vec![2, 2], None));

    // SAFETY: nothing changes the file.
    let bias: Frozen<f32> = context.map_file(&unsafe { MappedFile::open(file) }?, 0..8)?;
    let x = context.import_frozen(Arc::<[f32]>::from([1.0, 2.0, 3.0, 4.0]))?;
    let mut out = context.import(vec![0.0_f32; 4])?;
    stream.call(&op, args![x.strided([2, 2], [1, 2])?, &bias, out.shaped_mut([2, 2])?, 10.0, 0])?;
    assert!(out.is_in_place() && *out.view()? == [11.0, 32.0, 21.0, 42.0]);

    let mut own = vec![0.0_f32; 4];
    // SAFETY: the op has no indices, and the vector's elements stay where they are as it moves.
    let (op, mut raw) = unsafe {
        let address = own.as_mut_ptr() as u64;
        (context.op_unchecked(name, json!({}))?, context.import_raw::<f32>(address, 4, own)?)
    };
    let (x, turned) = (out.freeze()?, raw.strided_mut([2, 2], [1, 2])?);
    stream.call(&op, args![x.shaped([2, 2])?, Arg::none(), turned, 1.0, 1])?;
    assert_eq!(stream.download(&raw)?, [12.0, 22.0, 33.0, 43.0]);
    device.trim_pool()?;

    let plugin = host.status().plugins.into_iter().find(|it| it.id == "affine").expect("it runs");
    let counted: &OpStatus = &plugin.ops[0];
    assert_eq!((&*counted.name, counted.calls, plugin.worker_pid), (name, 2, None));
    assert_eq!((plugin.rollbacks, plugin.crashes), (0, 0));
    assert!(plugin.probation_left.is_some_and(|left| left.as_secs() <= 600));
    assert_eq!(*host.roll_back("nobody").unwrap_err().code(), Code::UNKNOWN_PLUGIN);
    assert_eq!(*context.op("no.such/1", json!({})).unwrap_err().code(), Code::UNSUPPORTED);
    Ok(())
}
