//! What passes between a host and the child in which it tries a build: one line of JSON to the
//! child's standard input, and a line for each report on its standard output.

use std::ffi::OsString;
use std::fmt;
use std::time::Duration;

use hotbay_cases::Case;
use hotbay_plugin_api::OpMemory;
use serde::{Deserialize, Serialize};

use crate::backend::Staged;
use crate::catalog::{Candidate, Sibling};
use crate::compute::Omitted;
use crate::definition::{Offering, OpCase};
use crate::error::SentError;

/// Raised whenever a request, a report or the set of cases changes: the child may be of another
/// release, and so may a remembered trial.
pub(super) const PROTOCOL: &str = "5";

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) id: String,
    pub(super) candidate: Build,
    /// Two generations of it may run side by side.
    pub(super) overlaps: bool,
    /// The host will not map it beside the serving build, since one of the two is isolated.
    pub(super) is_alone: bool,
    pub(super) serving: Option<Serving>,
    /// How long the cases may take on each device.
    pub(super) budget: Duration,
    /// Whether to run the cases that are the same for every program.
    pub(super) runs_suite: bool,
    /// The shapes that were in use when this build last failed a case. They are run on every device.
    pub(super) suspects: Vec<Case>,
    /// The slowdown that would matter. A shape that is well within it is timed only briefly.
    pub(super) slowdown: f64,
    pub(super) named: NamedTerms,
}

/// A call of a named op that the program makes, with its sort of memory and its estimated number.
pub(crate) type OpShape = (Option<OpMemory>, OpCase, u64);

/// What a candidate's named ops are tried on, and against.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct NamedTerms {
    pub(crate) shapes: Vec<OpShape>,
    /// The ids of the providers that it must agree with, best first.
    pub(crate) compared_with: Vec<String>,
    /// Those of them that the child can start.
    pub(crate) references: Vec<Build>,
    /// Whether to time it against the first of those.
    pub(crate) is_timed: bool,
    /// The backend that has the devices for an op plugin, unless that works on the host's memory.
    pub(crate) ground: Option<Build>,
}

/// All that it takes to start a build.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Build {
    pub(super) id: String,
    pub(super) ops: Offering,
    /// Its private copy; none for the built-in CPU backend.
    pub(super) file: Option<OsString>,
    pub(super) siblings: Vec<Sibling>,
    pub(super) config: String,
}

impl Build {
    pub(crate) fn of(candidate: &Candidate, copy: Option<&Staged>) -> Self {
        Self {
            id: candidate.plugin.manifest.id.clone(),
            ops: candidate.plugin.ops.clone(),
            file: copy.map(|copy| copy.path().into()),
            siblings: copy.map(|copy| copy.siblings().to_vec()).unwrap_or_default(),
            config: candidate.config.clone(),
        }
    }
}

/// The generation that a candidate would replace.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Serving {
    /// The child maps it first, as the host has. It is absent if the child cannot have it.
    pub(crate) build: Option<Build>,
    /// Whether to time the candidate against it.
    pub(crate) is_timed: bool,
    pub(crate) devices: Vec<ServingDevice>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ServingDevice {
    pub(crate) stable_id: String,
    /// The program is computing on it, and it is healthy.
    pub(crate) is_working: bool,
    /// The shapes that the program uses on it, each with its estimated number of calls.
    pub(crate) shapes: Vec<(Case, u64)>,
}

/// What the child is doing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Stage {
    /// The child has not answered yet.
    Spawned,
    MappingServing,
    Loading,
    Starting,
    KnownAnswers,
    /// This names the case, or the group of cases.
    Case(String),
    /// This names a call of a named op.
    NamedCase(String),
    /// The code that runs is another plugin's: a provider that serves, or the backend under an op plugin.
    Reference,
    Unloading,
    Swapping,
    TimingServing,
    TimingCandidate,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Spawned | Self::MappingServing => f.write_str("setting up"),
            Self::Loading => f.write_str("loading"),
            Self::Starting => f.write_str("starting"),
            Self::KnownAnswers => f.write_str("computing"),
            Self::Reference => f.write_str("running another plugin"),
            Self::Case(case) | Self::NamedCase(case) => write!(f, "computing {case}"),
            Self::Unloading => f.write_str("unloading"),
            Self::Swapping => f.write_str("swapping"),
            Self::TimingServing | Self::TimingCandidate => f.write_str("being timed"),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Reached(Stage),
    /// Only the timing remains.
    Found(Findings),
    /// With how many times as long the candidate takes, if it was timed.
    Finished(Option<f64>),
    Failed(SentError),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Findings {
    /// The stable ids of the devices that passed.
    pub(super) passed: Vec<String>,
    /// The other devices, none of which gave a wrong answer.
    pub(super) errors: Vec<(String, SentError)>,
    pub(super) omitted: Omitted,
    /// Why its named ops could not be compared with a provider that serves.
    pub(super) uncompared: Option<SentError>,
    /// How many times as long they take as that provider's.
    pub(super) op_slowdown: Option<f64>,
    /// Every library that was loaded.
    pub(super) libraries: Vec<OsString>,
}
