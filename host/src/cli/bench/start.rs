//! The time from building a host to its first result.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use hotbay::DataType::F32;
use hotbay::{Code, Error, OpName, Result};

use super::{Args, Figure, Setting, clock, ensure_right, select};
use crate::output::Output;
use crate::{Common, Outcome};

/// Each run is a new process, since a second host in this one would find much done already.
pub fn warm(setting: &Setting) -> Result<Figure> {
    let failed = |cause: &dyn std::fmt::Display| {
        let message = format!("a new process gave no result: {cause}");
        Error::new(Code::UNAVAILABLE, message, "see whether `hotbay run --once` works")
    };
    let mut command = Command::new(std::env::current_exe().map_err(|error| failed(&error))?);
    command.args(["bench", "--child", "--json", "--device", &setting.accelerator.id()]);
    command.args(setting.common.host_arguments()).stdin(Stdio::null());
    let median = clock::median_of(|| {
        let output = command.output().map_err(|error| failed(&error))?;
        let seconds = serde_json::from_slice(&output.stdout);
        seconds
            .map(Duration::from_secs_f64)
            .map_err(|_| failed(&String::from_utf8_lossy(&output.stdout).trim()))
    });
    median.map(Figure::from)
}

pub fn child(common: &Common, args: &Args, out: &Output) -> Outcome {
    let start = Instant::now();
    let (_host, accelerator) = select(common.builder(), args)?;
    let stream = accelerator.create_context()?.create_stream()?;
    let (from, mut to) = (stream.upload(&[1.5_f32, 2.5])?, stream.alloc(2)?);
    let expected = if accelerator.supports(&OpName::ADD, F32, F32) {
        stream.add(&from, &from, &mut to).map(|()| [3.0, 5.0])?
    } else {
        stream.copy(&from, &mut to).map(|()| [1.5, 2.5])?
    };
    ensure_right(stream.download(&to)? == expected, "the first result is wrong")?;
    out.document(&start.elapsed().as_secs_f64());
    Ok(true)
}
