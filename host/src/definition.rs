//! What a named op is: its definition in a manifest, and the check of a call against it.
//!
//! Nothing here calls a plugin. `docs/writing-ops.md` describes the format.

// Each uses only those above it.
mod document;
mod expression;
mod layout;

mod signature;

mod bound;

mod bind;
mod case;
mod infer;

mod example;
mod suite;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use hotbay_plugin_api::abi::CALL_INTERFACE;
use hotbay_plugin_api::{DataType, Manifest, OpMemory, SwapMode};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use bind::Given;
#[cfg(unix)]
pub(crate) use bound::SentBound;
pub(crate) use bound::{Bound, Placed};
pub(crate) use case::OpCase;
pub(crate) use document::{Document, Role};
pub(crate) use example::Example;
pub use infer::OperandShape;
pub(crate) use layout::Layout;
pub(crate) use signature::{Attributes, MOST_OPERANDS, Signature};
pub(crate) use suite::Purpose;

use crate::error::{Code, Error};

/// The most ops in one manifest, and the most examples of one op.
const MOST_OPS: usize = 256;
const MOST_EXAMPLES: usize = 64;

/// One provider's definition of one op, which is known to be sound.
#[derive(Debug)]
pub(crate) struct Definition {
    pub(crate) signature: Signature,
    pub(crate) examples: Vec<Example>,
    pub(crate) is_nondeterministic: bool,
    tolerances: BTreeMap<DataType, f64>,
    /// As its author wrote it.
    pub(crate) source: Value,
}

impl Definition {
    /// An error is a clause that says what is wrong.
    fn new(source: &Value) -> Result<Self, String> {
        let document: Document =
            serde_path_to_error::deserialize(source).map_err(|error| error.to_string())?;
        let signature = Signature::new(&document)?;
        if !(1..=MOST_EXAMPLES).contains(&document.examples.len()) {
            return Err(format!("it needs from 1 to {MOST_EXAMPLES} `examples`"));
        }
        if document.tolerance.values().any(|tolerance| !(0.0..1.0).contains(tolerance)) {
            return Err("a `tolerance` must be at least 0, and less than 1".to_owned());
        }
        let examples = document.examples.iter().enumerate().map(|(index, example)| {
            Example::new(&signature, example).map_err(|why| format!("in example {index}, {why}"))
        });
        Ok(Self {
            examples: examples.collect::<Result<_, _>>()?,
            signature,
            is_nondeterministic: document.nondeterministic,
            tolerances: document.tolerance,
            source: source.clone(),
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.signature.name
    }

    /// How far two right answers may differ in a call with these operands. Any one of them may be
    /// what limits the precision.
    pub(crate) fn tolerance(&self, case: &OpCase) -> f64 {
        let usual = |data_type| match data_type {
            DataType::Bf16 => 2e-2,
            DataType::F16 => 4e-3,
            DataType::F32 => 1e-4,
            DataType::F64 => 1e-10,
            _ => 0.0,
        };
        let types = case.operands.iter().flatten().map(|operand| operand.data_type);
        types.map(|it| self.tolerances.get(&it).copied().unwrap_or(usual(it))).fold(0.0, f64::max)
    }
}

/// The named ops of one plugin.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(into = "Sent", try_from = "Sent")]
pub(crate) struct Offering {
    pub(crate) definitions: Vec<Arc<Definition>>,
    /// Only an op plugin has one.
    pub(crate) memory: Option<OpMemory>,
}

type Sent = (Vec<Value>, Option<OpMemory>);

impl From<Offering> for Sent {
    fn from(offering: Offering) -> Self {
        (offering.definitions.iter().map(|it| it.source.clone()).collect(), offering.memory)
    }
}

impl TryFrom<Sent> for Offering {
    type Error = String;

    fn try_from((sources, memory): Sent) -> Result<Self, String> {
        if sources.len() > MOST_OPS {
            return Err(format!("it has more than {MOST_OPS} `named_ops`"));
        }
        let mut offering = Self { definitions: Vec::new(), memory };
        for (index, source) in sources.iter().enumerate() {
            let definition =
                Definition::new(source).map_err(|why| format!("in /named_ops/{index}: {why}"))?;
            if offering.find(definition.name()).is_some() {
                return Err(format!("it defines {} twice", definition.name()));
            }
            offering.definitions.push(Arc::new(definition));
        }
        Ok(offering)
    }
}

impl Offering {
    /// An error is a clause that says what is wrong with the manifest.
    pub(crate) fn of(manifest: &Manifest) -> Result<Self, String> {
        if manifest.op_memory.is_some() && manifest.named_ops.is_empty() {
            return Err("it has `op_memory`, and no `named_ops`".to_owned());
        }
        if manifest.op_memory.is_some() && manifest.swap != SwapMode::Overlap {
            return Err("an op plugin's `swap` must be \"overlap\"".to_owned());
        }
        (manifest.named_ops.clone(), manifest.op_memory).try_into()
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Arc<Definition>> {
        self.definitions.iter().find(|definition| definition.name() == name)
    }

    /// Fails if there are ops, and the plugin has no table to run them with.
    pub(crate) fn check_table(&self, has_table: bool) -> crate::Result<()> {
        if has_table || self.definitions.is_empty() {
            return Ok(());
        }
        let message = format!("it has `named_ops`, but its table {CALL_INTERFACE} is missing");
        Err(Error::new(Code::ABI_MISMATCH, message, "have its entry point return that table"))
    }

    /// The host checks a call against one provider's definition, and may then pass it to any other. So this
    /// fails if it defines the op of `other` otherwise. `owner` says where that one comes from.
    pub(crate) fn check_agreement(
        &self,
        other: &Definition,
        owner: impl Display,
    ) -> crate::Result<()> {
        let own = self.find(other.name());
        let Some(part) = own.and_then(|own| own.signature.difference(&other.signature)) else {
            return Ok(());
        };
        let message =
            format!("its {part} differ from those of {owner}, which has {}", other.signature);
        let help =
            "give the changed op a new major version, or remove the other provider and restart";
        Err(Error::new(Code::SIGNATURE_MISMATCH, message, help))
    }

    pub(crate) fn is_op_plugin(&self) -> bool {
        self.memory.is_some()
    }
}

#[cfg(test)]
mod tests;
