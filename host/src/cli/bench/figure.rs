//! A benchmark's result, and how the results are shown.

use std::time::Duration;

use serde_json::{Value, json};

use crate::output::{Output, row};

pub struct Figure {
    pub seconds: f64,
    pub work: Option<Work>,
}

#[derive(Clone, Copy)]
pub enum Work {
    Flops(usize),
    /// Read and written.
    Bytes(usize),
}

impl From<Duration> for Figure {
    fn from(median: Duration) -> Self {
        Self { seconds: median.as_secs_f64(), work: None }
    }
}

impl Figure {
    pub fn of(median: Duration, work: Work) -> Self {
        Self { work: Some(work), ..median.into() }
    }

    pub fn median(mut figures: Vec<Self>) -> Self {
        figures.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        figures.swap_remove(figures.len() / 2)
    }

    fn time(&self) -> String {
        format!("{:.1?}", Duration::from_secs_f64(self.seconds))
    }

    fn rate(&self) -> String {
        let billions = |count: usize| count as f64 / self.seconds / 1e9;
        match self.work {
            Some(Work::Flops(flops)) => format!("{:.1} GFLOP/s", billions(flops)),
            Some(Work::Bytes(bytes)) => format!("{:.1} GB/s", billions(bytes)),
            None => String::new(),
        }
    }
}

pub struct Line {
    pub name: String,
    pub figure: Figure,
    /// The same benchmark with no isolation, if `figure` is with it.
    pub in_process: Option<Figure>,
}

impl Line {
    fn json(&self) -> Value {
        let mut object = json!({ "name": self.name, "median_seconds": self.figure.seconds });
        match self.figure.work {
            Some(Work::Flops(flops)) => object["flops"] = flops.into(),
            Some(Work::Bytes(bytes)) => object["bytes"] = bytes.into(),
            None => {}
        }
        if let Some(peer) = &self.in_process {
            object["in_process_seconds"] = peer.seconds.into();
        }
        object
    }
}

pub fn print(lines: &[Line], is_compared: bool, out: &Output) {
    if out.json {
        return out.document(&lines.iter().map(Line::json).collect::<Vec<_>>());
    }
    if !is_compared {
        let rows = lines
            .iter()
            .map(|Line { name, figure, .. }| row([name, &figure.time(), &figure.rate()]));
        return out.table("", [row([&"NAME", &"MEDIAN", &"RATE"])].into_iter().chain(rows));
    }
    let rows = lines.iter().map(|Line { name, figure, in_process }| {
        let peer = in_process
            .as_ref()
            .map(|it| (it.time(), format!("{:.2}", figure.seconds / it.seconds)));
        let (time, ratio) = peer.unwrap_or_default();
        row([name, &figure.time(), &time, &ratio, &figure.rate()])
    });
    let heading = row([&"NAME", &"ISOLATED", &"IN-PROCESS", &"RATIO", &"RATE"]);
    out.table("", [heading].into_iter().chain(rows));
}
