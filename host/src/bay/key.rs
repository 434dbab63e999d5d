//! How the parts of a bay name a resident: a buffer, kernel, stream or event that the program made.

/// A resident's place in the register. It is reused only after the resident is destroyed, when no
/// stream's log mentions it any more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Key {
    Buffer(usize),
    Kernel(usize),
    Stream(usize),
    Event(usize),
}
