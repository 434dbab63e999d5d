//! A named op's parameters, and matching a Python call's arguments to them.

use arrayvec::ArrayVec;
use hotbay::serde_json::Value;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::claims::Access;

/// A definition has at most 16 operands and 8 scalars.
pub type PerParam<T> = ArrayVec<T, 24>;

pub struct Param {
    pub name: String,
    /// The same, interned, as a keyword usually is.
    keyword: Py<PyString>,
    pub sort: Sort,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sort {
    Operand { access: Access, is_optional: bool },
    Integer,
    Real,
}

/// An output that is allocated if it is not given, and is returned.
pub const RESULT: Sort = Sort::Operand { access: Access::Write, is_optional: false };

/// The operands, and then the scalars.
pub fn of(py: Python, definition: &Value) -> Vec<Param> {
    let param = |entry: &Value| {
        let (name, is_optional) = (entry["name"].as_str().unwrap_or(""), entry["optional"] == true);
        let sort = match entry["role"].as_str() {
            Some("input") => Sort::Operand { access: Access::Read, is_optional },
            Some("output") => Sort::Operand { access: Access::Write, is_optional },
            Some(_) => Sort::Operand { access: Access::Update, is_optional },
            None if entry["type"] == "i64" => Sort::Integer,
            None => Sort::Real,
        };
        Param { name: name.to_owned(), keyword: PyString::intern(py, name).unbind(), sort }
    };
    let lists = ["operands", "scalars"].map(|list| definition[list].as_array());
    lists.into_iter().flatten().flatten().map(param).collect()
}

/// Gives `given` an entry for each parameter, or says what is wrong. Outputs go only by their names, and `None` is as
/// good as left out.
#[inline(always)]
pub fn arrange<'py>(
    params: &[Param],
    (positional, keywords): (&Bound<'py, PyTuple>, Option<&Bound<'py, PyDict>>),
    given: &mut PerParam<Option<Bound<'py, PyAny>>>,
) -> Result<(), String> {
    let mut positional = positional.iter_borrowed();
    for param in params {
        let is_output = matches!(param.sort, Sort::Operand { access: Access::Write, .. });
        given.push(if is_output { None } else { positional.next().map(Borrowed::to_owned) });
    }
    if positional.len() > 0 {
        return Err("got too many arguments (outputs go by their names)".to_owned());
    }
    if let Some(keywords) = keywords {
        for (keyword, value) in keywords {
            let place = (params.iter().position(|it| keyword.is(&it.keyword)))
                .or_else(|| params.iter().position(|it| keyword.eq(&it.keyword).unwrap_or(false)))
                .ok_or_else(|| format!("has no `{keyword}`"))?;
            if given[place].replace(value).is_some() {
                return Err(format!("got `{keyword}` twice"));
            }
        }
    }
    for (argument, Param { name, sort, .. }) in given.iter_mut().zip(params) {
        argument.take_if(|it| it.is_none());
        let may_lack = *sort == RESULT || matches!(sort, Sort::Operand { is_optional: true, .. });
        if argument.is_none() && !may_lack {
            return Err(format!("needs `{name}`"));
        }
    }
    Ok(())
}
