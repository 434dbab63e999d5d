//! What a backend says about its config and its health.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use crate::Error;

/// Whether a [`Finding`] keeps the backend from starting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// It does.
    Error,
    /// It does not. A severity that the reader does not know counts as this.
    #[serde(other)]
    Warning,
}

/// Something that stands against running a config on this machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// Whether it keeps the backend from starting.
    pub severity: Severity,
    /// A short kebab-case code.
    #[serde(default)]
    pub code: String,
    /// What was found.
    pub message: String,
    /// What to do about it.
    #[serde(default)]
    pub help: String,
}

impl Finding {
    /// A finding that keeps the backend from starting.
    pub fn error(error: &Error) -> Self {
        Self {
            severity: Severity::Error,
            code: error.code().to_owned(),
            message: error.message().to_owned(),
            help: error.help().to_owned(),
        }
    }

    /// A finding that is reported, after which the backend starts.
    pub fn warning(error: &Error) -> Self {
        Self { severity: Severity::Warning, ..Self::error(error) }
    }
}

/// How well a device works, from best to worst.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Health {
    /// It is not running, or has not been checked.
    #[default]
    Unknown,
    /// It works.
    Healthy,
    /// It works, with some trouble.
    Degraded,
    /// It does not work, and is left out of selection until it does.
    Unhealthy,
    /// It will not work again until the process restarts.
    Critical,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unknown => "unknown",
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::Unhealthy => "unhealthy",
            Self::Critical => "critical",
        })
    }
}

/// A device's health, and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HealthReport {
    /// How well it works. A name that the reader does not know counts as degraded.
    #[serde(deserialize_with = "known_or_degraded")]
    pub status: Health,
    /// Why; may be empty.
    #[serde(default)]
    pub reason: String,
}

fn known_or_degraded<'de, D: Deserializer<'de>>(input: D) -> Result<Health, D::Error> {
    let name = serde_json::Value::String(String::deserialize(input)?);
    Ok(Health::deserialize(name).unwrap_or(Health::Degraded))
}

impl HealthReport {
    /// A report with a reason.
    pub fn new(status: Health, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into() }
    }

    /// All is well.
    pub fn healthy() -> Self {
        Self::new(Health::Healthy, "")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_backends_health_keeps_its_device_in_selection() {
        let read = |json| serde_json::from_str::<HealthReport>(json).unwrap().status;
        assert_eq!(read(r#"{"status": "throttled", "since": 3}"#), Health::Degraded);
        assert_eq!(read(r#"{"status": "critical"}"#), Health::Critical);
    }
}
