//! `test.top_k/1`, which has an operand of indices, an optional operand, a bounded scalar, a workspace and
//! two outputs. The plugin has a setting, a health check and figures of its own.

use std::collections::BTreeMap;
use std::ops::Add;
use std::path::PathBuf;
use std::sync::Arc;

use hotbay_plugin_api::{
    Call, Element, Health, HealthReport, NamedOps, OpPlugin, PlanRequest, Result, export_ops,
};

#[derive(serde::Deserialize)]
struct Config {
    /// The plugin is unhealthy while this file exists.
    unhealthy_while: Option<PathBuf>,
}

struct TopK {
    config: Config,
    /// Each plan has a clone, so that they can be counted.
    plans: Arc<()>,
}

export_ops!(TopK);

impl OpPlugin for TopK {
    const MANIFEST: &'static str = include_str!("../manifest.json");
    type Config = Config;

    fn initialize(config: Config) -> Result<Self> {
        Ok(Self { config, plans: Arc::new(()) })
    }

    fn health(&self) -> Result<HealthReport> {
        Ok(match self.config.unhealthy_while.as_ref().is_some_and(|file| file.exists()) {
            true => HealthReport::new(Health::Unhealthy, "the test says so"),
            false => HealthReport::healthy(),
        })
    }

    fn metrics(&self) -> BTreeMap<String, f64> {
        [("plans".to_owned(), (Arc::strong_count(&self.plans) - 1) as f64)].into()
    }
}

impl NamedOps for TopK {
    type Plan = Arc<()>;

    fn prepare(&self, _: &PlanRequest) -> Result<Arc<()>> {
        Ok(self.plans.clone())
    }

    /// One row's column numbers.
    fn workspace(&self, _: &Arc<()>, call: &Call) -> Result<usize> {
        Ok(call.operand(0).map_or(0, |table| table.shape::<2>()[1] * size_of::<i64>()))
    }

    fn call(&self, _: &Arc<()>, call: &Call) -> Result<()> {
        if call.operand(0).is_some_and(|it| it.is::<f32>()) {
            top::<f32>(call)
        } else {
            top::<f64>(call)
        }
    }
}

fn top<T: Element + Add<Output = T> + Into<f64>>(call: &Call) -> Result<()> {
    let (table, rows) = (call.input::<T>(0)?, call.input::<i32>(1)?);
    let bias = call.operand(2).map(|_| call.input::<T>(2)).transpose()?;
    let (mut values, mut columns) = (call.output::<T>(3)?, call.output::<i64>(4)?);
    let (first, [m, k]) = (call.integer(0), values.shape());
    let order = &mut call.workspace::<i64>()?[first as usize..];
    for at in 0..m {
        let row = table.at(rows[at] as usize);
        let value = |column: i64| {
            bias.map_or(row[column as usize], |it| row[column as usize] + it[column as usize])
        };
        for (place, column) in order.iter_mut().zip(first..) {
            *place = column;
        }
        order.sort_by(|&a, &b| f64::total_cmp(&value(b).into(), &value(a).into()));
        for (rank, &column) in order[..k].iter().enumerate() {
            (values[[at, rank]], columns[[at, rank]]) = (value(column), column);
        }
    }
    Ok(())
}
