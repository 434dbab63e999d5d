//! An opcode and its modifiers, such as `ld.global.nc.v4.f32`, to an operation.

use super::arithmetic::{Calculation, Comparison, Formula, Rounding};
use super::{Class, Operation, Shuffle, Space, Type};

/// The modifiers that nothing has claimed yet.
struct Modifiers<'a>(Vec<&'a str>);

impl Modifiers<'_> {
    fn one_of<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        choices.iter().find(|(name, _)| self.has(name)).map(|(_, value)| *value)
    }

    fn has(&mut self, name: &str) -> bool {
        self.0.iter().position(|own| *own == name).map(|index| self.0.remove(index)).is_some()
    }

    /// Claims modifiers that change nothing here.
    fn allow(&mut self, names: &[&str]) {
        self.0.retain(|own| !names.contains(own));
    }

    fn data_type(&mut self) -> Option<Type> {
        let index = self.0.iter().position(|name| Type::named(name).is_some())?;
        Type::named(self.0.remove(index))
    }

    fn space(&mut self) -> Space {
        use Space::*;
        let spaces = [
            ("global", Global),
            ("const", Global),
            ("shared", Shared),
            ("local", Local),
            ("param", Param),
        ];
        self.one_of(&spaces).unwrap_or(Generic)
    }
}

pub(super) fn decode(opcode: &str) -> Option<(Operation, Type)> {
    // This is the only instruction on its type that is known.
    if opcode == "cvt.rn.bf16.f32" {
        return Some((Operation::Calculate(Calculation::of(Formula::ToBf16)), Type::named("b16")?));
    }
    let mut parts = opcode.split('.');
    let (name, mut modifiers) = (parts.next()?, Modifiers(parts.collect()));
    let data_type = match name {
        "bra" | "bar" | "ret" | "exit" | "trap" => Type::named("b32")?,
        _ => modifiers.data_type()?,
    };
    let operation = match name {
        "mov" => Operation::Move,
        "cvta" if modifiers.has("to") => {
            Operation::Rebase((modifiers.space() as u64).wrapping_neg())
        }
        "cvta" => Operation::Rebase(modifiers.space() as u64),
        "ld" | "st" => {
            modifiers.allow(&["nc", "volatile", "v2", "v4"]);
            (if name == "ld" { Operation::Load } else { Operation::Store })(modifiers.space())
        }
        "atom" => {
            let step = modifiers.one_of(&[("add", "add"), ("min", "min"), ("max", "max")])?;
            Operation::Atomic(modifiers.space(), calculation(step, data_type, &mut modifiers)?)
        }
        "bra" => {
            modifiers.allow(&["uni"]);
            Operation::Branch
        }
        "bar" if modifiers.has("sync") => Operation::Barrier,
        "shfl" if modifiers.has("sync") => Operation::Shuffle(modifiers.one_of(&[
            ("up", Shuffle::Up),
            ("down", Shuffle::Down),
            ("bfly", Shuffle::Butterfly),
            ("idx", Shuffle::Index),
        ])?),
        "ret" | "exit" => Operation::Return,
        "trap" => Operation::Trap,
        _ => Operation::Calculate(calculation(name, data_type, &mut modifiers)?),
    };
    modifiers.0.is_empty().then_some((operation, data_type))
}

fn calculation(name: &str, data_type: Type, modifiers: &mut Modifiers) -> Option<Calculation> {
    use Formula::*;
    let float = data_type.class == Class::Float;
    let halves = [("lo", Low), ("hi", High), ("wide", Wide)];
    let formula = match name {
        "cvt" => Convert(modifiers.data_type()?),
        _ if float && data_type.bits == 16 => return None,
        "setp" => Compare(comparison(modifiers, float)?),
        "selp" => Select,
        "add" => Add,
        "sub" => Subtract,
        "div" => Divide,
        "neg" => Negate,
        "abs" => Absolute,
        "min" => Least,
        "max" => Greatest,
        "mul" if float => Low,
        "fma" if float => Fused,
        "copysign" if float => CopySign,
        "rcp" if float => Function(f64::recip),
        "sqrt" if float => Function(f64::sqrt),
        "rsqrt" if float => Function(|x| x.sqrt().recip()),
        "ex2" if float => Function(f64::exp2),
        "lg2" if float => Function(f64::log2),
        _ if float => return None,
        "mul" | "mad" => modifiers.one_of(&halves)?,
        "rem" => Remainder,
        "and" => And,
        "or" => Or,
        "xor" => Xor,
        "not" => Not,
        "shl" => ShiftLeft,
        "shr" => ShiftRight,
        "bfe" => Extract,
        "bfi" => Insert,
        "prmt" => Permute,
        _ => return None,
    };
    let mut result = Calculation::of(formula);
    if float || matches!(formula, Convert(Type { class: Class::Float, .. })) {
        use Rounding::*;
        modifiers.allow(&["rn", "approx", "full"]);
        (result.flush, result.saturate) = (modifiers.has("ftz"), modifiers.has("sat"));
        if name == "cvt" {
            let ways = [("rni", Nearest), ("rzi", ToZero), ("rmi", Down), ("rpi", Up)];
            result.to_whole = modifiers.one_of(&ways);
        } else if data_type.bits == 32 {
            let ways = [("rz", ToZero), ("rm", Down), ("rp", Up)];
            result.rounding = modifiers.one_of(&ways).unwrap_or(Nearest);
        }
    }
    Some(result)
}

fn comparison(modifiers: &mut Modifiers, float: bool) -> Option<Comparison> {
    let name = modifiers.0.first()?;
    let (ordered, unordered) = match (*name, name.strip_suffix('u')) {
        ("nan", _) if float => ("never", true),
        (_, Some(ordered)) if float => (ordered, true),
        _ => (*name, false),
    };
    let [less, equal, greater] = match ordered {
        "never" => [false; 3],
        "num" => [true; 3],
        "eq" => [false, true, false],
        "ne" => [true, false, true],
        "lt" | "lo" => [true, false, false],
        "le" | "ls" => [true, true, false],
        "gt" | "hi" => [false, false, true],
        "ge" | "hs" => [false, true, true],
        _ => return None,
    };
    modifiers.0.remove(0);
    Some(Comparison { less, equal, greater, unordered })
}
