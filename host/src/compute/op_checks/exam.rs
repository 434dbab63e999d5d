//! What a build's named ops must pass by themselves: their examples, made-up cases, and the shapes in use.

use std::time::Instant;

use hotbay_plugin_api::ErrorKind;

use super::OpRunner;
use crate::compute::cases::Omitted;
use crate::compute::private::{Examinee, Guest};
use crate::definition::{OpCase, Purpose};
use crate::error::Result;

/// A provider, and a device on which it can work: one of its own, if it is a backend.
#[derive(Clone, Copy)]
pub(crate) struct Party<'a> {
    pub(crate) guest: &'a Guest,
    pub(crate) ground: Examinee<'a>,
}

/// Whose code is about to run, so that a crash or a hang is blamed on the right one.
pub(crate) enum Turn<'a> {
    Candidate(&'a OpCase),
    Reference,
}

pub(crate) struct Exam<'a> {
    /// No case is begun after it.
    pub(crate) deadline: Instant,
    /// A case whose operands span more is left out.
    pub(crate) most_bytes: usize,
    pub(crate) announce: &'a dyn Fn(Turn),
    pub(crate) omitted: Omitted,
}

/// Whether a case was run. An op may decline a case, and may find seeded values invalid.
pub(super) fn unless_declined<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Invalid) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// An op has no excuse for finding its own example invalid.
pub(super) fn unless_unsupported(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
        Err(error) if error.kind() == ErrorKind::Invalid => {
            Err(super::wrong(error.message().to_owned()))
        }
        other => other.map(|()| true),
    }
}

impl Party<'_> {
    pub(crate) fn with_runner<T>(self, work: impl FnOnce(&OpRunner) -> Result<T>) -> Result<T> {
        self.ground.with_guests(&[self.guest], |context| work(&OpRunner::new(context)?))
    }

    /// Runs the examples of all its ops. They are a named op's known answers.
    pub(crate) fn check_examples(self, announce: &dyn Fn(Turn)) -> Result<()> {
        self.with_runner(|runner| {
            for definition in &self.guest.offering.definitions {
                for example in &definition.examples {
                    announce(Turn::Candidate(&example.case));
                    unless_unsupported(runner.check_example(definition, example))?;
                }
            }
            Ok(())
        })
    }
}

impl Exam<'_> {
    /// Runs `check` unless the case is too large or too late. A lack of memory leaves it out too.
    pub(super) fn attempt(
        &mut self,
        case: &OpCase,
        check: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if case.bytes() > self.most_bytes {
            self.omitted.for_size += 1;
        } else if Instant::now() >= self.deadline {
            self.omitted.for_time += 1;
        } else {
            match check() {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    self.omitted.for_memory += 1
                }
                outcome => return outcome,
            }
        }
        Ok(())
    }

    /// Checks that these cases keep the rules, with nothing to compare their answers with.
    pub(crate) fn run_cases(&mut self, candidate: Party, cases: &[OpCase]) -> Result<()> {
        let announce = self.announce;
        candidate.with_runner(|runner| {
            cases.iter().try_for_each(|case| {
                announce(Turn::Candidate(case));
                self.attempt(case, || unless_declined(runner.answer(case)).map(drop))
            })
        })
    }

    /// Runs the cases that are made up from each definition, and some of them with other strides.
    pub(crate) fn run_suite(&mut self, candidate: Party) -> Result<()> {
        let announce = self.announce;
        candidate.with_runner(|runner| {
            for definition in &candidate.guest.offering.definitions {
                let cases =
                    [Purpose::Shapes, Purpose::EmptyAxes].map(|it| definition.suite(it)).concat();
                for (index, case) in cases.iter().enumerate() {
                    announce(Turn::Candidate(case));
                    self.attempt(case, || match index % 5 {
                        1 => unless_declined(runner.check_strides(definition, case)).map(drop),
                        _ => unless_declined(runner.answer(case)).map(drop),
                    })?;
                }
            }
            Ok(())
        })
    }
}
