//! What a new build's named ops must pass: their examples, made-up cases, and a comparison with the
//! providers that serve.

use std::time::Instant;

use hotbay_plugin_api::ErrorKind;

use super::{OpRunner, agree};
use crate::compute::cases::{Omitted, unsupported_in_use};
use crate::compute::private::{Examinee, Guest};
use crate::definition::{OpCase, Purpose};
use crate::error::{Code, Error, Result};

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
    fn attempt(&mut self, case: &OpCase, check: impl FnOnce() -> Result<()>) -> Result<()> {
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

    /// [`compare`](Self::compare), on the examples and the made-up cases of each op that both define. An op
    /// in `done` is left out, and the others are added to it.
    pub(crate) fn compare_suites(
        &mut self,
        parties @ [candidate, reference]: [Party; 2],
        done: &mut Vec<String>,
    ) -> Result<Option<Error>> {
        let mut cases = Vec::new();
        for definition in &reference.guest.offering.definitions {
            let name = definition.name().to_owned();
            if candidate.guest.offering.find(&name).is_some() && !done.contains(&name) {
                cases.extend(definition.examples.iter().map(|example| example.case.clone()));
                cases.extend(definition.suite(Purpose::Shapes));
                done.push(name);
            }
        }
        self.compare(parties, &mut cases, &mut Vec::new())
    }

    /// Compares the candidate with a provider that serves, on those `cases` that this reference takes, and
    /// leaves the others in the list. Those that the candidate declines are added to `declined`.
    ///
    /// An error refuses the candidate. If it is the reference that fails, that failure is returned.
    pub(crate) fn compare(
        &mut self,
        [candidate, reference]: [Party; 2],
        cases: &mut Vec<OpCase>,
        declined: &mut Vec<OpCase>,
    ) -> Result<Option<Error>> {
        let (announce, id, mut failure) = (self.announce, &reference.guest.id, None);
        let mut compare_all = |ours: &OpRunner, theirs: &OpRunner| {
            for case in std::mem::take(cases) {
                let Some(definition) = reference.guest.offering.find(&case.op) else {
                    cases.push(case);
                    continue;
                };
                self.attempt(&case, || {
                    announce(Turn::Reference);
                    let wanted = unless_declined(theirs.answer(&case)).or_else(|error| {
                        if error.kind() == ErrorKind::OutOfMemory {
                            return Err(error);
                        }
                        failure = Some(error.about(format_args!("the serving \"{id}\" failed")));
                        Ok(None)
                    })?;
                    let Some(wanted) = wanted else {
                        cases.push(case.clone());
                        return Ok(());
                    };
                    announce(Turn::Candidate(&case));
                    let got = match ours.answer(&case) {
                        Err(error) if error.kind() == ErrorKind::Unsupported => {
                            declined.push(case.clone());
                            return Ok(());
                        }
                        got => got?,
                    };
                    let source = format!("the serving \"{id}\" has");
                    agree(definition, &case, [&got, &wanted], &source)
                        .map_err(|it| disagreement(it.about(&case), candidate))
                })?;
            }
            announce(Turn::Reference);
            Ok(())
        };
        candidate.with_runner(|ours| reference.with_runner(|theirs| compare_all(ours, theirs)))?;
        Ok(failure)
    }

    /// Takes out of `cases` those that this provider would run.
    pub(crate) fn drop_taken(&self, provider: Party, cases: &mut Vec<OpCase>) -> Result<()> {
        (self.announce)(Turn::Reference);
        provider.with_runner(|runner| {
            cases.retain(|case| runner.stage(case).and_then(|staged| staged.time(1)).is_err());
            Ok(())
        })
    }

    /// Fails if any case is left that only the build being replaced has taken.
    pub(crate) fn check_none_lost(cases: &[OpCase]) -> Result<()> {
        cases.first().map_or(Ok(()), |case| Err(unsupported_in_use(case)))
    }
}

fn disagreement(error: Error, candidate: Party) -> Error {
    let id = &candidate.guest.id;
    let help = format!(
        "use another build; or if this one mends a wrong result, set /plugins/{id}/compare to false"
    );
    Error::new(Code::DISAGREES, error.message(), help)
}
