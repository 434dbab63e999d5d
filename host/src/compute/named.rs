//! Named ops: asking for one, and calling it.

use std::fmt;
use std::sync::Arc;

use arc_swap::ArcSwap;
use hotbay_plugin_api::{DataType, ErrorKind};
use serde_json::Value;

use super::argument::Arg;
use super::buffer::Slice;
use super::context::Context;
use super::stream::Stream;
use crate::backend::Frame;
use crate::bay::{Answer, Attempt, OpCell, Plan, Start, Wanted};
use crate::config::nearest;
use crate::definition::{Bound, OperandShape};
use crate::error::{Code, Error, Result};

/// An op that a plugin defines, with its attributes, on one device. Clones are cheap.
///
/// It stays valid as providers come and go, and each call goes to the best that takes it. A provider
/// whose file is removed goes on serving a handle that has no other.
#[derive(Clone)]
pub struct NamedOp(Arc<Open>);

struct Open {
    cell: Arc<OpCell>,
    /// Its place in the registry.
    index: usize,
    context: Context,
}

impl Drop for Open {
    fn drop(&mut self) {
        let bay = self.context.bay();
        if bay.process.is_current() {
            bay.ops.close(self.index);
        }
    }
}

/// A named op for which the program has a fallback of its own. See [`Context::watch_op`].
pub struct WatchedOp {
    context: Context,
    name: String,
    attributes: Value,
    /// The registry's version when it was last asked, and its answer.
    latest: ArcSwap<(Option<u64>, Result<Option<NamedOp>>)>,
}

impl Context {
    /// The op of this name, such as `acme.attention/1`, with attributes that match its schema.
    ///
    /// It fails with [`Code::UNSUPPORTED`] if nobody provides the op for this device, once the host's first
    /// scan has settled. An op that takes indices needs [`op_unchecked`](Self::op_unchecked).
    pub fn op(&self, name: &str, attributes: Value) -> Result<NamedOp> {
        self.require(name, &attributes).and_then(NamedOp::checked)
    }

    /// [`op`](Self::op), even for an op with an operand of indices, which the host cannot check.
    ///
    /// # Safety
    ///
    /// In every call, each index must lie within the bound that the op's definition gives it.
    pub unsafe fn op_unchecked(&self, name: &str, attributes: Value) -> Result<NamedOp> {
        self.require(name, &attributes)
    }

    /// Follows an op that may have no provider yet, or may lose its last. It calls no plugin.
    pub fn watch_op(&self, name: &str, attributes: Value) -> WatchedOp {
        let (context, latest) = (self.clone(), ArcSwap::from_pointee((None, Ok(None))));
        WatchedOp { context, name: name.to_owned(), attributes, latest }
    }

    fn open(&self, wanted: &Wanted) -> Result<Option<NamedOp>> {
        let bay = self.bay();
        if !bay.serving()?.has_native() {
            let message = format!("{} lends no op its buffers' addresses", self.device().id());
            return Err(Error::new(
                Code::UNSUPPORTED,
                message,
                "use a backend that has `hotbay.native/1`, and is not an isolated GPU's",
            ));
        }
        let opened = bay.ops.open(bay, self.device(), wanted)?;
        Ok(opened
            .map(|(index, cell)| NamedOp(Arc::new(Open { cell, index, context: self.clone() }))))
    }

    fn require(&self, op: &str, attributes: &Value) -> Result<NamedOp> {
        let (registry, wanted) = (&self.bay().ops, Wanted { op, attributes, is_optional: false });
        loop {
            let version = registry.version();
            match self.open(&wanted)? {
                Some(op) => return Ok(op),
                None if registry.wait_until_settled() || registry.version() != version => {}
                None => break,
            }
        }
        let serving = registry.serving();
        let names = serving.iter().flat_map(|(it, _)| &it.offering.definitions).map(|it| it.name());
        let help = match nearest(op, names).filter(|known| *known != op) {
            Some(known) => format!("did you mean \"{known}\"?"),
            None => "install a plugin that has it; `hotbay ops` lists what is provided".to_owned(),
        };
        Err(Error::new(
            Code::UNSUPPORTED,
            format!("nobody provides {op} on {}", self.device().id()),
            help,
        ))
    }
}

impl NamedOp {
    fn checked(self) -> Result<Self> {
        let Some(operand) = self.0.cell.definition.signature.unchecked_operand() else {
            return Ok(self);
        };
        let message =
            format!("{} takes indices in `{operand}`, which the host cannot check", self.name());
        Err(Error::invalid(
            message,
            "ask for it with `op_unchecked`, and keep the indices in bounds",
        ))
    }

    /// Its name, such as `acme.attention/1`.
    pub fn name(&self) -> &str {
        &self.0.cell.terms.op
    }

    /// The ids of the plugins that a call is offered to now, best first.
    pub fn providers(&self) -> Vec<String> {
        let mut ids: Vec<String> = Vec::new();
        // During a backend's swap, both of its generations have a plan.
        for plan in self.0.cell.plans.load().iter() {
            if !ids.contains(&plan.provider.id) {
                ids.push(plan.provider.id.clone());
            }
        }
        ids
    }

    /// Works out the type and shape of each output from those of the other operands, so that it can be
    /// allocated. `given` has an entry for each operand, which is `None` for such an output and for an
    /// optional input that is left out. The result lacks only the latter.
    pub fn shapes(
        &self,
        given: &[Option<(DataType, &[usize])>],
    ) -> Result<Vec<Option<OperandShape>>> {
        let OpCell { definition, attributes, .. } = self.cell();
        definition.signature.infer(attributes, given)
    }

    pub(super) fn cell(&self) -> &OpCell {
        &self.0.cell
    }
}

impl WatchedOp {
    /// The op, if a provider in good standing has it now. Until the providers change, this only reads
    /// what it found last time. An error means that the attributes or the provider are wrong.
    ///
    /// The result keeps working for as long as it is kept, so ask again for each request.
    pub fn get(&self) -> Result<Option<NamedOp>> {
        let bay = self.context.bay();
        bay.process.check()?;
        let (version, latest) = (Some(bay.ops.version()), self.latest.load());
        if latest.0 == version {
            return latest.1.clone();
        }
        let wanted = Wanted { op: &self.name, attributes: &self.attributes, is_optional: true };
        let found = match &latest.1 {
            Ok(Some(op)) if bay.ops.is_provided(op.0.index) => Ok(Some(op.clone())),
            _ => match self.context.open(&wanted) {
                Ok(Some(op)) => op.checked().map(Some),
                Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
                // Any other trouble may pass with no change to the providers.
                Err(error) if error.kind() != ErrorKind::Invalid => return Err(error),
                other => other,
            },
        };
        self.latest.store(Arc::new((version, found.clone())));
        found
    }
}

impl Stream {
    /// Calls a named op with its operands and then its scalars, listed with [`args!`](crate::args).
    ///
    /// An operand with no [shape](crate::Buffer::shaped) takes the one that the others imply. A call that
    /// does not match the op's definition fails, and nothing runs. So does one that no provider takes,
    /// with [`Code::UNSUPPORTED`].
    ///
    /// On the host's memory it waits for the stream, as a [`read`](Self::read) does, and the work is done
    /// when it returns. On any other device the work is queued.
    pub fn call(&self, op: &NamedOp, arguments: &mut [Arg<'_>]) -> Result<()> {
        let (op, mut bound) = (op.cell(), Bound::empty());
        self.bay().process.check()?;
        let given = (arguments.len(), |index: usize| arguments[index].given());
        (self.context().device().check_owns(&op.device, "op"))
            .and_then(|()| op.definition.signature.bind(&op.attributes, given, &mut bound))
            .map_err(|error| self.refuse(error))?;
        if bound.is_empty() {
            return Ok(());
        }
        let mut frame = Frame::empty(&bound);
        frame.fill(op.terms.space);
        'anew: loop {
            let (plans, mut declined) = (op.plans.load(), None);
            for plan in plans.iter() {
                match self.offer(op, plan, &mut frame)? {
                    Answer::Taken => return Ok(()),
                    Answer::Declined(why) => declined.get_or_insert(why.about(&plan.provider.id)),
                };
                frame.forget_addresses();
                // A backend's swap may have held this call back until its plans were out of date.
                if !Arc::ptr_eq(&plans, &op.plans.load()) {
                    continue 'anew;
                }
            }
            return Err(self.refuse(untaken(op, declined)));
        }
    }

    #[inline(always)]
    fn offer(&self, op: &OpCell, plan: &Plan, frame: &mut Frame<Start>) -> Result<Answer> {
        match plan.provider.instance.workspace(plan.handle, frame) {
            Ok(0) => self.bay().call(self.queue(), Attempt { op, plan, frame, workspace: None }),
            Ok(size) => self.offer_with_workspace(op, plan, frame, size),
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(Answer::Declined(error)),
            Err(error) => {
                plan.count_failure(&error, self.context().device(), false);
                Err(error)
            }
        }
    }

    #[inline(never)]
    fn offer_with_workspace(
        &self,
        op: &OpCell,
        plan: &Plan,
        frame: &mut Frame<Start>,
        size: usize,
    ) -> Result<Answer> {
        let mut workspace = self.workspace();
        // A little room to spare serves a shape that grows with each call, as attention's does.
        let buffer = match workspace.buffer.take().filter(|buffer| buffer.len() >= size) {
            Some(buffer) => buffer,
            None => (self.context().alloc(size.saturating_add(size / 8)))
                .map_err(|error| error.about(format_args!("the workspace of {}", op.terms.op)))?,
        };
        workspace.used = size;
        let start = Slice::from(&*workspace.buffer.insert(buffer)).region;
        self.bay().call(self.queue(), Attempt { op, plan, frame, workspace: Some((start, size)) })
    }
}

#[cold]
fn untaken(op: &OpCell, declined: Option<Error>) -> Error {
    match declined {
        Some(why) => why.about(format_args!("no provider of {} takes this call", op.terms.op)),
        None => {
            let message = format!("no provider of {} is running", op.terms.op);
            Error::new(Code::UNAVAILABLE, message, "start its plugin again")
        }
    }
}

impl fmt::Debug for NamedOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} with {} on {}",
            self.name(),
            self.0.cell.terms.attributes,
            self.0.cell.device.id()
        )
    }
}

impl fmt::Debug for WatchedOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WatchedOp").field(&self.name).finish()
    }
}
