//! A plugin's states, and the one table of the steps between them.

use std::fmt;

use serde::Serialize;

/// Where a plugin is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// Its file was admitted. None of its code has run.
    Discovered,
    /// It is being copied, probed and mapped.
    Loading,
    /// Its code is mapped.
    Loaded,
    /// It is taking its config and finding its devices.
    Initializing,
    /// It has found its devices.
    Initialized,
    /// It is getting ready, and proving that it computes correctly.
    Starting,
    /// It serves calls.
    Running,
    /// Its queued work has ended, and it is going idle.
    Stopping,
    /// It refuses calls, and keeps its buffers.
    Stopped,
    /// It is being destroyed and unmapped.
    Unloading,
    /// It is gone.
    Unloaded,
    /// A step went wrong.
    Failed,
    /// The file was refused without running any of its code.
    Rejected,
    /// Another file with the same id comes first.
    Shadowed,
    /// The config or the policy leaves it out.
    Disabled,
    /// The file is no plugin, but a library that one links.
    Library,
}

/// What moves a plugin from one resting state to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Step {
    /// Copy, probe and map the best file.
    Load,
    /// Hand it its config.
    Initialize,
    /// Let it serve calls.
    Start,
    /// Let queued work end, then refuse calls.
    Stop,
    /// Wait for its last buffer, stream, event and kernel to be dropped, then unmap it.
    Unload,
}

/// A step that the present state does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a plugin that is {state} cannot {step}")]
#[non_exhaustive]
pub struct IllegalTransition {
    /// The state that it is in.
    pub state: State,
    /// The step that was asked for.
    pub step: Step,
}

impl Step {
    /// The table: the states that allow the step, the state during it, and the state after it.
    fn row(self) -> (&'static [State], State, State) {
        use State::*;
        match self {
            Self::Load => (&[Discovered, Unloaded], Loading, Loaded),
            Self::Initialize => (&[Loaded], Initializing, Initialized),
            Self::Start => (&[Initialized, Stopped], Starting, Running),
            Self::Stop => (&[Running], Stopping, Stopped),
            Self::Unload => (&[Loaded, Initialized, Stopped, Failed], Unloading, Unloaded),
        }
    }

    pub(crate) fn allowed_from(self) -> &'static [State] {
        self.row().0
    }

    /// The state after the step. Unloading leaves nothing to be in a failed state.
    pub(crate) fn ends_in(self, succeeded: bool) -> State {
        if succeeded || self == Self::Unload { self.row().2 } else { State::Failed }
    }
}

impl State {
    /// The state during `step`.
    pub(crate) fn begin(self, step: Step) -> Result<Self, IllegalTransition> {
        let (from, during, _) = step.row();
        if from.contains(&self) { Ok(during) } else { Err(IllegalTransition { state: self, step }) }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const STEPS: [Step; 5] = [Step::Load, Step::Initialize, Step::Start, Step::Stop, Step::Unload];

    /// What a backend has been told so far, kept apart from the table.
    #[derive(Default)]
    struct Told {
        mapped: bool,
        configured: bool,
        serving: bool,
        broken: bool,
    }

    impl Told {
        fn allows(&self, step: Step) -> bool {
            match step {
                Step::Unload => self.broken || (self.mapped && !self.serving),
                _ if self.broken => false,
                Step::Load => !self.mapped,
                Step::Initialize => self.mapped && !self.configured,
                Step::Start => self.configured && !self.serving,
                Step::Stop => self.serving,
            }
        }

        fn apply(&mut self, step: Step, succeeded: bool) {
            match step {
                Step::Unload => *self = Self::default(),
                _ if !succeeded => (self.broken, self.serving) = (true, false),
                Step::Load => self.mapped = true,
                Step::Initialize => self.configured = true,
                Step::Start => self.serving = true,
                Step::Stop => self.serving = false,
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn the_table_allows_exactly_the_sensible_steps(
            walk in prop::collection::vec((0..5_usize, prop::bool::weighted(0.85)), 0..80),
        ) {
            let (mut state, mut told) = (State::Discovered, Told::default());
            for (index, succeeded) in walk {
                let step = STEPS[index];
                match state.begin(step) {
                    Ok(during) => {
                        prop_assert!(told.allows(step), "{state} allowed {step}");
                        prop_assert!(STEPS.iter().all(|&other| during.begin(other).is_err()));
                        told.apply(step, succeeded);
                        state = step.ends_in(succeeded);
                    }
                    Err(refusal) => {
                        prop_assert!(!told.allows(step), "{state} refused {step}");
                        prop_assert_eq!(refusal, IllegalTransition { state, step });
                    }
                }
                prop_assert_eq!(state == State::Running, told.serving);
                prop_assert!(STEPS.iter().any(|&next| state.begin(next).is_ok()), "stuck");
            }
        }
    }
}
