//! Compares a new build's named ops with the providers that serve, one provider at a time and best first.

use hotbay_plugin_api::ErrorKind;

use super::exam::{Exam, Party, Turn, unless_declined};
use super::{OpRunner, agree};
use crate::compute::cases::unsupported_in_use;
use crate::definition::{OpCase, Purpose};
use crate::error::{Code, Error, Result};

/// What is left to do for one candidate.
pub(crate) struct Comparison<'a> {
    candidate: Party<'a>,
    /// The shapes in use that no provider has taken yet.
    untaken: Vec<OpCase>,
    /// The shapes in use that the candidate declines, and that only the build being replaced is known to take.
    lost: Vec<OpCase>,
    /// The ops whose examples and made-up cases have been compared.
    compared: Vec<String>,
}

impl<'a> Comparison<'a> {
    pub(crate) fn new(candidate: Party<'a>, in_use: Vec<OpCase>) -> Self {
        Self { candidate, untaken: in_use, lost: Vec::new(), compared: Vec::new() }
    }

    /// Whether a further provider would add nothing.
    pub(crate) fn is_complete(&self) -> bool {
        let ops = self.candidate.guest.offering.definitions.len();
        self.untaken.is_empty() && self.lost.is_empty() && self.compared.len() == ops
    }

    /// Compares the candidate with the next provider, on all that no earlier one has taken.
    ///
    /// An error refuses the candidate. If it is the reference that fails, that failure is returned.
    pub(crate) fn with(&mut self, reference: Party, exam: &mut Exam) -> Result<Option<Error>> {
        (exam.announce)(Turn::Reference);
        let is_usable = reference.with_runner(|runner| {
            self.lost.retain(|case| runner.stage(case).and_then(|staged| staged.time(1)).is_err());
            Ok(())
        });
        if let Err(failure) = is_usable {
            return Ok(Some(failure));
        }
        let (parties, mut declined) = ([self.candidate, reference], Vec::new());
        let failure = compare(exam, parties, &mut self.untaken, &mut declined)?;
        if reference.guest.id == self.candidate.guest.id {
            self.lost.append(&mut declined);
        }
        Ok(failure.or(compare(exam, parties, &mut self.made_up_cases(reference), &mut declined)?))
    }

    /// The examples and made-up cases of each op that both parties define, unless it has been compared.
    fn made_up_cases(&mut self, reference: Party) -> Vec<OpCase> {
        let mut cases = Vec::new();
        for definition in &reference.guest.offering.definitions {
            let name = definition.name().to_owned();
            if self.candidate.guest.offering.find(&name).is_some() && !self.compared.contains(&name)
            {
                cases.extend(definition.examples.iter().map(|example| example.case.clone()));
                cases.extend(definition.suite(Purpose::Shapes));
                self.compared.push(name);
            }
        }
        cases
    }

    /// Fails if the candidate would leave a shape in use with no provider. Otherwise it runs the shapes that
    /// there was nothing to compare with.
    pub(crate) fn finish(self, exam: &mut Exam) -> Result<()> {
        if let Some(case) = self.lost.first() {
            (exam.announce)(Turn::Candidate(case));
            return Err(unsupported_in_use(case));
        }
        exam.run_cases(self.candidate, &self.untaken)
    }
}

/// Compares those `cases` that the reference takes, and leaves the others in the list. Those that the candidate
/// declines are added to `declined`. It returns as [`Comparison::with`] does.
fn compare(
    exam: &mut Exam,
    [candidate, reference]: [Party; 2],
    cases: &mut Vec<OpCase>,
    declined: &mut Vec<OpCase>,
) -> Result<Option<Error>> {
    let (announce, id, mut failure) = (exam.announce, &reference.guest.id, None);
    let mut compare_all = |ours: &OpRunner, theirs: &OpRunner| {
        for case in std::mem::take(cases) {
            let Some(definition) = reference.guest.offering.find(&case.op) else {
                cases.push(case);
                continue;
            };
            exam.attempt(&case, || {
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

fn disagreement(error: Error, candidate: Party) -> Error {
    let id = &candidate.guest.id;
    let help = format!(
        "use another build; or if this one mends a wrong result, set /plugins/{id}/compare to false"
    );
    Error::new(Code::DISAGREES, error.message(), help)
}
