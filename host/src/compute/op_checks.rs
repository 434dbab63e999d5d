//! Runs one case of a named op between guard bytes, and finds what it has done wrong.
//!
//! The trial, the health checks and `hotbay check` are all built on this.

mod comparison;
mod exam;
mod suite;

use std::time::{Duration, Instant};

use hotbay_cases::{FENCE, POISON, Strided};
use hotbay_plugin_api::{ErrorKind, Role as Borrow};

pub(crate) use comparison::Comparison;
pub(crate) use exam::{Exam, Party, Turn};
pub use suite::OpCheck;

use super::argument::{Arg, Form};
use super::buffer::{Buffer, Slice};
use super::context::Context;
use super::named::NamedOp;
use super::stream::Stream;
use crate::backend::Argument;
use crate::definition::{Definition, Example, Given, Layout, OpCase, Role};
use crate::error::{Code, Error, Result};

/// Guard bytes on each side of an operand, and after the workspace.
const GUARD: usize = 256;
/// What the outputs and the workspace hold before the first run and before the second. An element that
/// still holds both was never written.
const FILLERS: [u8; 2] = [POISON, 0x5a];

/// The elements of each operand. They are empty for one that is absent, or that is not written.
pub(crate) type Elements = Vec<Vec<u8>>;

fn wrong(message: String) -> Error {
    Error::new(Code::WRONG_ANSWER, message, "use another build, and tell its author")
}

/// Fails if the written operands differ by more than the definition allows.
fn agree(
    definition: &Definition,
    case: &OpCase,
    [got, wanted]: [&Elements; 2],
    source: &str,
) -> Result<()> {
    if definition.is_nondeterministic {
        return Ok(());
    }
    for (index, (operand, shape)) in
        definition.signature.operands.iter().zip(&case.operands).enumerate()
    {
        let tolerance = definition.tolerance(case);
        if let Some(difference) =
            shape.as_ref().and_then(|it| it.difference(&got[index], &wanted[index], tolerance))
        {
            return Err(wrong(format!("`{}` has {difference} as {source}", operand.name)));
        }
    }
    Ok(())
}

/// One operand in a buffer of its own.
struct Slot {
    shape: Strided,
    role: Role,
    buffer: Buffer<u8>,
    /// Where its first element is.
    start: usize,
    /// All of the buffer as it is before a call.
    before: Vec<u8>,
}

impl Slot {
    fn argument(&self) -> Result<Arg<'_>> {
        let Strided { data_type, shape, strides } = &self.shape;
        let (start, len) = (
            Slice::from(&self.buffer).region.skip(self.start),
            self.shape.image_size() / data_type.size(),
        );
        let role = if self.role == Role::Input { Borrow::Input } else { Borrow::InOut };
        let layout = Layout::strided(shape, strides, len, role.writes())?;
        Ok(Arg(Argument::Range { start, data_type: *data_type, len, role }, Form::Shaped(layout)))
    }
}

/// One case with its operands in place.
pub(crate) struct Staged<'a> {
    stream: &'a Stream,
    op: NamedOp,
    case: &'a OpCase,
    slots: Vec<Option<Slot>>,
}

impl Staged<'_> {
    fn call(&self, repeats: usize) -> Result<()> {
        let operands =
            self.slots.iter().map(|slot| slot.as_ref().map_or(Ok(Arg::none()), Slot::argument));
        let scalars = self.case.scalars.iter().map(|scalar| match scalar.given::<()>() {
            Given::Integer(integer) => Ok(Arg::from(integer)),
            Given::Real(real) => Ok(Arg::from(real)),
            _ => unreachable!("a scalar is a number"),
        });
        let mut arguments: Vec<_> = operands.chain(scalars).collect::<Result<_>>()?;
        (0..repeats).try_for_each(|_| self.stream.call(&self.op, &mut arguments))?;
        self.stream.synchronize()
    }

    pub(crate) fn time(&self, repeats: usize) -> Result<Duration> {
        let start = Instant::now();
        self.call(repeats).map(|()| start.elapsed())
    }

    /// Calls the op with its outputs and its workspace full of `filler`.
    fn run(&mut self, filler: u8) -> Result<Elements> {
        for slot in self.slots.iter_mut().flatten().filter(|slot| slot.role != Role::Input) {
            if slot.role == Role::Output {
                for run in slot.shape.runs() {
                    slot.before[slot.start..][run].fill(filler);
                }
            }
            self.stream.write(&slot.before, &mut slot.buffer)?;
        }
        // The size of the workspace is known once a call has asked for it, so only later runs fill it.
        let mut workspace = self.stream.workspace();
        let (used, is_guarded) = (std::mem::take(&mut workspace.used), workspace.buffer.is_some());
        if is_guarded {
            workspace.buffer = Some(self.stream.upload(&vec![filler; used + GUARD])?);
        }
        drop(workspace);
        self.call(1).or_else(|error| self.check_declined(&error).and(Err(error)))?;
        let workspace = self.stream.workspace();
        if let Some(buffer) =
            workspace.buffer.as_ref().filter(|_| is_guarded && workspace.used == used)
            && self.stream.download(buffer.slice(used..)?)?.iter().any(|&byte| byte != filler)
        {
            return Err(wrong(format!("it wrote past the {used} bytes of its workspace")));
        }
        drop(workspace);
        (0..self.slots.len()).map(|index| self.written(index)).collect()
    }

    /// A call that is declined goes to the next provider, which must find the operands as they were.
    fn check_declined(&self, error: &Error) -> Result<()> {
        let slots =
            self.slots.iter().enumerate().filter(|_| error.kind() == ErrorKind::Unsupported);
        for (index, slot) in slots.filter_map(|(index, slot)| Some((index, slot.as_ref()?))) {
            if self.stream.download(&slot.buffer)? != slot.before {
                return Err(wrong(format!(
                    "it wrote to `{}`, and then declined the call",
                    self.name(index)
                )));
            }
        }
        Ok(())
    }

    fn name(&self, index: usize) -> &str {
        &self.op.cell().definition.signature.operands[index].name
    }

    /// The elements of a written operand, if nothing around or between them has changed.
    fn written(&self, index: usize) -> Result<Vec<u8>> {
        let Some(slot) = self.slots[index].as_ref().filter(|slot| slot.role != Role::Input) else {
            return Ok(Vec::new());
        };
        let mut after = self.stream.download(&slot.buffer)?;
        let elements = slot.shape.gather(&after[slot.start..]);
        slot.shape
            .scatter(&slot.shape.gather(&slot.before[slot.start..]), &mut after[slot.start..]);
        if after == slot.before {
            return Ok(elements);
        }
        let place = match after.iter().zip(&slot.before).position(|(a, b)| a != b) {
            Some(at) if at < slot.start => "before the start",
            Some(at) if at < slot.start + slot.shape.image_size() => "between the elements",
            _ => "past the end",
        };
        Err(wrong(format!("it wrote {place} of `{}`", self.name(index))))
    }

    /// Runs the op twice, and returns what it wrote if it has kept every rule.
    fn answer(mut self) -> Result<Elements> {
        let mut first = self.run(FILLERS[0])?;
        if self.stream.workspace().buffer.is_some() {
            first = self.run(FILLERS[0])?;
        }
        let runs = [first, self.run(FILLERS[1])?];
        for (index, slot) in self.slots.iter().enumerate() {
            let (Some(slot), name) = (slot, self.name(index)) else { continue };
            if slot.role == Role::Input && self.stream.download(&slot.buffer)? != slot.before {
                return Err(wrong(format!("it wrote to the input `{name}`, or next to it")));
            }
            let unwritten = slot.shape.first_unwritten([&runs[0][index], &runs[1][index]], FILLERS);
            if let Some(element) = unwritten.filter(|_| slot.role == Role::Output) {
                return Err(wrong(format!(
                    "it left `{name}` unwritten at {:?}",
                    slot.shape.place(element)
                )));
            }
        }
        let source = "in a second run, so it may read an output or its workspace before writing it";
        agree(&self.op.cell().definition, self.case, [&runs[0], &runs[1]], source)?;
        let [first, _] = runs;
        Ok(first)
    }
}

/// Runs cases on whichever provider a context has. "Unsupported" means that it declines the case.
pub(crate) struct OpRunner(Stream);

impl OpRunner {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        context.create_stream().map(Self)
    }

    fn op_of(&self, case: &OpCase) -> Result<NamedOp> {
        let attributes = serde_json::from_str(&case.attributes).unwrap_or_default();
        // SAFETY: `stage_on` gives it only seeded indices within their bounds, or an example's, which
        // were checked when the definition was read.
        unsafe { self.0.context().op_unchecked(&case.op, attributes) }
    }

    pub(crate) fn stage<'a>(&'a self, case: &'a OpCase) -> Result<Staged<'a>> {
        self.stage_on(self.op_of(case)?, case, None, false)
    }

    /// Without `given` elements, the case gets seeded ones that depend only on its types and shapes. If
    /// it `is_skewed`, its operands are aligned only for their own types.
    fn stage_on<'a>(
        &'a self,
        op: NamedOp,
        case: &'a OpCase,
        given: Option<&Elements>,
        is_skewed: bool,
    ) -> Result<Staged<'a>> {
        let signature = &op.cell().definition.signature;
        let bounds = signature.index_bounds(case).ok_or_else(|| {
            Error::new(Code::UNSUPPORTED, "the case is no call that the definition allows", "")
        })?;
        let slots = case.operands.iter().enumerate().map(|(index, shape)| {
            let Some(shape) = shape.clone() else { return Ok(None) };
            let (role, start) = (
                signature.operands[index].role,
                GUARD + usize::from(is_skewed) * shape.data_type.size(),
            );
            let mut before = vec![
                if role == Role::Input { POISON } else { FENCE };
                start + shape.image_size() + GUARD
            ];
            match given {
                _ if role == Role::Output => {}
                Some(given) => shape.scatter(&given[index], &mut before[start..]),
                None => shape
                    .scatter(&shape.seeded(index as u64 + 1, bounds[index]), &mut before[start..]),
            }
            Ok(Some(Slot { buffer: self.0.upload(&before)?, shape, role, start, before }))
        });
        let slots = slots.collect::<Result<_>>()?;
        *self.0.workspace() = Default::default();
        Ok(Staged { stream: &self.0, op, case, slots })
    }

    /// What the op writes for seeded inputs.
    fn answer(&self, case: &OpCase) -> Result<Elements> {
        self.stage(case)?.answer().map_err(|error| error.about(case))
    }

    fn check_example(
        &self,
        definition: &Definition,
        Example { case, given, expected }: &Example,
    ) -> Result<()> {
        let got = self.stage_on(self.op_of(case)?, case, Some(given), false)?.answer();
        got.and_then(|got| agree(definition, case, [&got, expected], "its example says"))
            .map_err(|it| it.about(case))
    }

    /// Fails unless other strides and alignments give the answer of this dense case. It is "unsupported"
    /// if the op declines them all.
    fn check_strides(&self, definition: &Definition, case: &OpCase) -> Result<()> {
        let (dense, op) = (self.answer(case)?, self.op_of(case)?);
        let mut outcome = None;
        for (step, padding, is_transposed) in
            [(1, 0, false), (1, 3, false), (2, 1, false), (1, 0, true)]
        {
            let strided =
                case.with_layouts(|operand| operand.laid_out(step, padding, is_transposed));
            let got = self.stage_on(op.clone(), &strided, None, true)?.answer();
            let source = "with operands that are dense and aligned";
            match got.and_then(|got| agree(definition, case, [&got, &dense], source)) {
                Err(error) if *error.code() == Code::UNSUPPORTED => {
                    outcome = outcome.or(Some(Err(error)))
                }
                Err(error) => return Err(error.about(strided)),
                Ok(()) => outcome = Some(Ok(())),
            }
        }
        outcome.unwrap_or(Ok(()))
    }
}
