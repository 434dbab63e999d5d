//! An interpreter of PTX. It refuses a module with any opcode or modifier that it does not know.

mod arithmetic;
mod decode;
mod execute;
mod parse;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(crate) use execute::{Launch, run};
pub(crate) use parse::parse;

use arithmetic::Calculation;

pub(crate) struct Module {
    pub(crate) version: (i32, i32),
    /// The 75 of `sm_75`.
    pub(crate) target: i32,
    pub(crate) kernels: Vec<Kernel>,
}

#[derive(Default)]
pub(crate) struct Kernel {
    pub(crate) name: String,
    /// Where each lies in the parameter space.
    pub(crate) params: Vec<Range<usize>>,
    /// Static shared memory. The dynamic part follows it.
    pub(crate) shared_bytes: usize,
    pub(crate) max_threads: Option<u32>,
    local_bytes: usize,
    /// The module's variables, which can only be read.
    constants: Vec<u8>,
    /// What a thread starts with: [`SPECIAL`], then registers and literals as they are met.
    registers: Vec<u64>,
    code: Vec<Instruction>,
}

/// The first registers: three, for `.x`, `.y` and `.z`, of each of these.
const SPECIAL: [&str; 4] = ["%tid", "%ntid", "%ctaid", "%nctaid"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Class {
    /// Untyped bits and predicates too.
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Type {
    class: Class,
    bits: u32,
}

impl Type {
    fn named(name: &str) -> Option<Self> {
        let (class, bits) = match name.split_at_checked(1)? {
            ("p", "red") => (Class::Unsigned, "1"),
            ("b" | "u", bits @ ("8" | "16" | "32" | "64")) => (Class::Unsigned, bits),
            ("s", bits @ ("8" | "16" | "32" | "64")) => (Class::Signed, bits),
            ("f", bits @ ("16" | "32" | "64")) => (Class::Float, bits),
            _ => return None,
        };
        Some(Self { class, bits: bits.parse().ok()? })
    }

    /// The low bits of a register as this type, extended to 64.
    fn extend(self, value: u64) -> u64 {
        let spare = 64 - self.bits;
        match self.class {
            Class::Signed => ((value << spare) as i64 >> spare) as u64,
            _ => value << spare >> spare,
        }
    }
}

/// A state space. Its value is where it starts among generic addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u64)]
enum Space {
    Generic = 1,
    Global = 0,
    Shared = 2 << 60,
    Local = 3 << 60,
    Param = 4 << 60,
}

/// Where a module's variables start among global addresses.
const CONSTANTS: u64 = 5 << 60;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Clone, Copy, Debug)]
enum Operation {
    Calculate(Calculation),
    /// Also packs several registers into one, and unpacks them.
    Move,
    /// Adds this, to turn an address of one space into one of another.
    Rebase(u64),
    Load(Space),
    Store(Space),
    Atomic(Space, Calculation),
    Branch,
    Barrier,
    Shuffle(Shuffle),
    Return,
    Trap,
}

struct Instruction {
    /// It runs only if this predicate has this value.
    guard: Option<(usize, bool)>,
    operation: Operation,
    data_type: Type,
    /// The registers of its first operand, which most operations write.
    first: Vec<usize>,
    /// The registers of its other operands.
    rest: Vec<usize>,
    /// What its address adds to a register.
    offset: u64,
    text: String,
}
