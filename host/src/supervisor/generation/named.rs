//! What a generation's named ops must pass in this process, before they serve.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backend::Space;
use crate::compute::{Comparison, Exam, Examinee, Guest, Omitted, Party};
use crate::error::{Error, Result};
use crate::supervisor::shared::Shared;
use crate::trial::{NamedTerms, omission, uncompared};

/// In the program's own process, a shape in use whose operands span more bytes than this is left out.
const MOST_BYTES: usize = 64 << 20;

/// The checks of one candidate's named ops.
pub(super) struct OpVetting {
    pub(super) shared: Arc<Shared>,
    pub(super) guest: Guest,
    pub(super) terms: NamedTerms,
    /// The limit of a step.
    pub(super) limit: Duration,
}

impl OpVetting {
    /// Lends `work` the device on which the candidate's ops run: `own` itself, unless that only stands in
    /// for an op plugin.
    pub(super) fn on_ground<T>(
        &self,
        own: Examinee,
        work: impl FnOnce(Party) -> Result<T>,
    ) -> Result<T> {
        match self.guest.offering.memory {
            None => work(Party { guest: &self.guest, ground: own }),
            memory => self.shared.board.with_party(&self.guest, (memory, self.limit), work),
        }
    }

    /// The other op plugins that serve, best first.
    pub(super) fn others(&self) -> Vec<Guest> {
        let serving = self.shared.ops.serving().into_iter();
        let others = serving.filter(|(it, _)| it.id != self.guest.id && it.offering.is_op_plugin());
        others
            .map(|(it, _)| Guest::new(&it.id, &it.offering, it.instance.instance().guard()))
            .collect()
    }

    /// Does what a trial would have done, for a build that has had none. Returns warnings.
    pub(super) fn examine(&self, candidate: Party, budget: Duration) -> Result<Vec<Error>> {
        let memory = Space::of(&candidate.ground.device.facts).memory();
        let in_use = self.terms.shapes.iter().filter(|(sort, ..)| *sort == memory);
        let mut comparison =
            Comparison::new(candidate, in_use.map(|(_, case, _)| case.clone()).collect());
        let deadline = Instant::now() + budget;
        let mut exam = Exam {
            deadline,
            most_bytes: MOST_BYTES,
            announce: &|_| {},
            omitted: Omitted::default(),
        };
        let mut warnings = Vec::new();
        for (provider, _) in self.shared.ops.serving() {
            let is_reference = self.terms.compared_with.contains(&provider.id);
            if !is_reference || provider.offering.memory.is_some_and(|own| Some(own) != memory) {
                continue;
            }
            let guest =
                Guest::new(&provider.id, &provider.offering, provider.instance.instance().guard());
            let compared =
                self.shared.board.with_party(&guest, (memory, self.limit), |reference| {
                    Ok(comparison.with(reference, &mut exam))
                });
            // A backend that has no device for this memory is no reference.
            warnings.extend(compared.unwrap_or(Ok(None))?.as_ref().map(uncompared));
        }
        comparison.finish(&mut exam)?;
        exam.run_suite(candidate)?;
        warnings.extend(omission(exam.omitted));
        Ok(warnings)
    }
}
