//! The checks that `hotbay check` makes on a named op.

use std::thread;
use std::time::Duration;

use super::exam::{unless_declined, unless_unsupported};
use super::{OpRunner, agree};
use crate::compute::context::Context;
use crate::definition::{Definition, OpCase, Purpose};
use crate::error::Result;
use crate::sync::no_thread;

const THREADS: usize = 4;
/// Each thread runs each of its cases this often.
const ROUNDS: usize = 12;
/// Before each, it repeats the call for about this long, so that most of its time is spent in the op.
const BURST: Duration = Duration::from_millis(3);
/// The threads share this many cases, the largest of those that span at most this many bytes.
const SHARED_CASES: (usize, usize) = (3, 1 << 17);

/// One check of a named op. It is public for the command alone, and may change in any release.
#[derive(Clone, Copy, Debug)]
pub enum OpCheck {
    /// The definition's examples give their answers.
    Examples,
    /// On many shapes it writes all of its outputs, and nothing else.
    Shapes,
    /// Strides and alignment do not change the answer.
    Strides,
    /// It copes with axes of the length 0.
    EmptyAxes,
    /// Threads that share a plan get the answers that one thread gets.
    Threads,
}

impl Context {
    /// Makes a check on the op that `plugin` defines, and returns how many cases it took. It is public for
    /// the command alone.
    #[doc(hidden)]
    pub fn check_op(&self, plugin: &str, op: &str, check: OpCheck) -> Result<usize> {
        let serving = self.bay().ops.serving();
        let definition = serving
            .iter()
            .find_map(|(it, _)| it.offering.find(op).filter(|_| it.id == plugin).cloned());
        drop(serving);
        let Some(definition) = definition else { return Ok(0) };
        let runner = OpRunner::new(self)?;
        let count = |purpose, run: &dyn Fn(&OpCase) -> Result<()>| {
            let cases = definition.suite(purpose);
            cases.iter().map(|case| Ok(usize::from(unless_declined(run(case))?.is_some()))).sum()
        };
        match check {
            OpCheck::Examples => (definition.examples.iter())
                .map(|example| {
                    unless_unsupported(runner.check_example(&definition, example)).map(usize::from)
                })
                .sum(),
            OpCheck::Shapes => count(Purpose::Shapes, &|case| runner.answer(case).map(drop)),
            OpCheck::EmptyAxes => count(Purpose::EmptyAxes, &|case| runner.answer(case).map(drop)),
            OpCheck::Strides => {
                count(Purpose::Shapes, &|case| runner.check_strides(&definition, case))
            }
            OpCheck::Threads => self.check_threads(&runner, &definition),
        }
    }

    fn check_threads(&self, runner: &OpRunner, definition: &Definition) -> Result<usize> {
        let mut cases = definition.suite(Purpose::Shapes);
        cases.retain(|case| case.bytes() <= SHARED_CASES.1);
        cases.sort_by_key(|case| std::cmp::Reverse(case.bytes()));
        let mut known = Vec::new();
        for case in &cases {
            // The cases that have the same attributes share a plan.
            let same = known
                .iter()
                .find(|(other, ..): &&(&OpCase, _, _)| other.attributes == case.attributes);
            let op = same.map_or_else(|| runner.op_of(case), |(_, op, _)| Ok(Clone::clone(op)));
            if let Some((op, alone)) =
                unless_declined(op.and_then(|op| Ok((op, runner.answer(case)?))))?
            {
                known.push((case, op, alone));
            }
            if known.len() == SHARED_CASES.0 {
                break;
            }
        }
        let work = |first: usize| {
            let runner = OpRunner::new(self)?;
            known.iter().cycle().skip(first).take(ROUNDS * known.len()).try_for_each(
                |(case, op, alone)| {
                    let mut staged = runner.stage_on(op.clone(), case, None, false)?;
                    let repeats = BURST.div_duration_f64(staged.time(1)?).min(1000.0) as usize;
                    let got = staged.call(repeats).and_then(|()| staged.run(super::FILLERS[0]));
                    got.and_then(|got| agree(definition, case, [&got, alone], "on one thread"))
                        .map_err(|it| it.about(case))
                },
            )
        };
        thread::scope(|scope| {
            let threads = (0..THREADS)
                .map(|first| thread::Builder::new().spawn_scoped(scope, move || work(first)));
            let threads: Vec<_> = threads.collect::<Result<_, _>>().map_err(no_thread)?;
            threads.into_iter().try_for_each(|it| {
                it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })?;
        Ok(known.len())
    }
}
