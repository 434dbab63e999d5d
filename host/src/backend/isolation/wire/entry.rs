//! One entry of a lane, as words.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::{FixedState, FoldHasher};
use hotbay_plugin_api::{DataType, Role, Scalar, with_element};
use smallvec::SmallVec;

use super::message::Point;
use crate::backend::command::{Argument, Command, LaunchSize, Matrix, Op, OpKind, Product, Types};
use crate::backend::handles::{BufferHandle, KernelHandle, Place};

pub(crate) enum Entry<'a> {
    /// With `is_awaited`, the host waits to hear whether the backend took the command.
    Command { command: Command<'a, Place, KernelHandle>, is_awaited: bool },
    /// Make known when the work so far has ended. A timed event is kept until it is forgotten.
    Record { is_timed: bool },
    /// Hold later work back until another stream has reached this point.
    After(Point),
    /// The host has taken the stream's failure, which no longer counts against new work.
    Forgive,
}

/// The first word of each entry.
const COPY: u64 = 1;
const FILL: u64 = 2;
const MATMUL: u64 = 3;
const BINARY: u64 = 4;
const AXPY: u64 = 5;
const REDUCE: u64 = 6;
const LAUNCH: u64 = 7;
const FENCE: u64 = 8;
const TIMED: u64 = 9;
const AFTER: u64 = 10;
const FORGIVE: u64 = 11;
/// Added to the first word of a command that is awaited.
const AWAITED: u64 = 1 << 8;

const ROLES: [Role; 4] = [Role::Input, Role::Output, Role::InOut, Role::Table];

pub(crate) const FORGIVE_WORDS: [u64; 1] = [FORGIVE];

pub(crate) fn record_words(is_timed: bool) -> [u64; 1] {
    [if is_timed { TIMED } else { FENCE }]
}

pub(crate) fn after_words(point: Point) -> [u64; 3] {
    [AFTER, point.stream, point.number]
}

/// A command's words, and a hash of those that could make a backend refuse it.
pub(crate) struct Encoded {
    pub(crate) words: SmallVec<[u64; 64]>,
    shape: FoldHasher<'static>,
}

impl Encoded {
    #[inline(always)]
    pub(crate) fn of<B, K>(command: &Command<'_, B, K>) -> Self
    where
        B: Copy + Into<Place>,
        K: Copy + Into<KernelHandle>,
    {
        static SEED: FixedState = FixedState::with_seed(0);
        let mut out = Self { words: SmallVec::new(), shape: SEED.build_hasher() };
        match *command {
            Command::Copy { from, to, bytes } => {
                out.shaping([COPY]).places([from, to]).words.push(bytes as u64);
            }
            Command::Fill { to, value, count } => {
                out.shaping([FILL]).places([to]).scalar(value).words.push(count as u64);
            }
            Command::Op(op) => out.op(op),
            Command::Launch { kernel, size, arguments } => {
                out.shaping([LAUNCH, kernel.into().0]);
                match size {
                    LaunchSize::Map { rows, cols } => out.sizes([0, rows, cols]),
                    LaunchSize::Reduce { rows, cols } => out.sizes([1, rows, cols]),
                    LaunchSize::Native { blocks, threads, shared_bytes } => out
                        .sizes([2, shared_bytes])
                        .shaping(blocks.map(u64::from))
                        .shaping(threads.map(u64::from)),
                };
                for argument in arguments {
                    out.argument(argument);
                }
            }
        }
        out
    }

    #[inline(always)]
    fn op(&mut self, op: Op<impl Copy + Into<Place>>) {
        let (kind, Types { input, output }) = op.signature();
        let head = |tag| [tag, kind as u64 | u64::from(input.code() << 8 | output.code() << 16)];
        match op {
            Op::Matmul(Product { m, k, n, batch, alpha, beta, a, b, c, .. }) => {
                self.shaping(head(MATMUL)).sizes([m, k, n, batch]);
                self.shaping([alpha.to_bits(), beta.to_bits()]);
                for Matrix { start, is_transposed, leading, stride } in [a, b, c] {
                    self.places([start]).sizes([is_transposed.into(), leading, stride]);
                }
                self
            }
            Op::Binary { len, a, b, out, .. } => {
                self.shaping(head(BINARY)).sizes([len]).places([a, b, out])
            }
            Op::Axpy { alpha, len, x, y } => {
                self.shaping(head(AXPY)).scalar(alpha).sizes([len]).places([x, y])
            }
            Op::Reduce { rows, cols, input, out, .. } => {
                self.shaping(head(REDUCE)).sizes([rows, cols]).places([input, out])
            }
        };
    }

    #[inline(always)]
    fn argument(&mut self, argument: &Argument<impl Copy + Into<Place>>) {
        match *argument {
            Argument::Scalar(scalar) => {
                self.words.push(ROLES.len() as u64);
                self.scalar(scalar);
            }
            Argument::Range { start, data_type, len, role } => {
                let role = ROLES.iter().position(|&known| known == role).unwrap_or(0);
                self.words.extend_from_slice(&[role as u64, data_type.code().into(), len as u64]);
                self.places([start]);
            }
        }
    }

    #[inline(always)]
    fn shaping<const N: usize>(&mut self, words: [u64; N]) -> &mut Self {
        for word in words {
            self.shape.write_u64(word);
            self.words.push(word);
        }
        self
    }

    #[inline(always)]
    fn sizes<const N: usize>(&mut self, sizes: [usize; N]) -> &mut Self {
        self.shaping(sizes.map(|size| size as u64))
    }

    #[inline(always)]
    fn places<const N: usize>(&mut self, places: [impl Into<Place>; N]) -> &mut Self {
        for Place { buffer, offset } in places.map(Into::into) {
            self.words.push(buffer.0);
            self.words.push(offset as u64);
        }
        self
    }

    #[inline(always)]
    fn scalar(&mut self, scalar: Scalar) -> &mut Self {
        self.shaping([scalar.data_type().code().into()]).words.push(scalar.bits());
        self
    }

    /// Commands that differ only in their buffers and scalars have the same shape.
    #[inline(always)]
    pub(crate) fn shape(&self) -> u64 {
        self.shape.finish()
    }

    pub(crate) fn set_awaited(&mut self) {
        self.words[0] |= AWAITED;
    }
}

/// Reads entries, and turns the host's numbers into the backend's handles.
pub(crate) struct Decoder<'a, B, K> {
    pub(crate) words: &'a [u64],
    pub(crate) buffer: B,
    pub(crate) kernel: K,
}

impl<B, K> Decoder<'_, B, K>
where
    B: Fn(u64) -> Option<BufferHandle>,
    K: Fn(u64) -> Option<KernelHandle>,
{
    /// `None` means that the words are garbage. A launch's arguments are put in `arguments`.
    #[inline(always)]
    pub(crate) fn entry(mut self, arguments: &mut Vec<Argument<Place>>) -> Option<Entry<'_>> {
        let first = self.word()?;
        let command = match first & !AWAITED {
            FENCE | TIMED => return Some(Entry::Record { is_timed: first == TIMED }),
            AFTER => {
                return Some(Entry::After(Point { stream: self.word()?, number: self.word()? }));
            }
            FORGIVE => return Some(Entry::Forgive),
            COPY => Command::Copy { from: self.place()?, to: self.place()?, bytes: self.size()? },
            FILL => Command::Fill { to: self.place()?, value: self.scalar()?, count: self.size()? },
            LAUNCH => {
                let (number, size) = (self.word()?, self.launch_size()?);
                arguments.clear();
                while !self.words.is_empty() {
                    arguments.push(self.argument()?);
                }
                Command::Launch { kernel: (self.kernel)(number)?, size, arguments }
            }
            tag => Command::Op(self.op(tag)?),
        };
        self.words
            .is_empty()
            .then_some(Entry::Command { command, is_awaited: first & AWAITED != 0 })
    }

    #[inline(always)]
    fn op(&mut self, tag: u64) -> Option<Op<Place>> {
        let [kind, input, output, ..] = self.word()?.to_le_bytes();
        let kind = *OpKind::ALL.get(usize::from(kind))?;
        let (input, output) =
            (DataType::from_code(input.into())?, DataType::from_code(output.into())?);
        let types = Types { input, output };
        Some(match tag {
            MATMUL => Op::Matmul(Product {
                types,
                m: self.size()?,
                k: self.size()?,
                n: self.size()?,
                batch: self.size()?,
                alpha: f64::from_bits(self.word()?),
                beta: f64::from_bits(self.word()?),
                a: self.matrix()?,
                b: self.matrix()?,
                c: self.matrix()?,
            }),
            BINARY => {
                let (len, a, b, out) = (self.size()?, self.place()?, self.place()?, self.place()?);
                Op::Binary { kind, data_type: input, len, a, b, out }
            }
            AXPY => {
                let (alpha, len) = (self.scalar()?, self.size()?);
                Op::Axpy { alpha, len, x: self.place()?, y: self.place()? }
            }
            REDUCE => {
                let (rows, cols) = (self.size()?, self.size()?);
                Op::Reduce { kind, types, rows, cols, input: self.place()?, out: self.place()? }
            }
            _ => return None,
        })
    }

    fn matrix(&mut self) -> Option<Matrix<Place>> {
        let (start, is_transposed) = (self.place()?, self.word()? != 0);
        Some(Matrix { start, is_transposed, leading: self.size()?, stride: self.size()? })
    }

    fn launch_size(&mut self) -> Option<LaunchSize> {
        Some(match self.word()? {
            0 => LaunchSize::Map { rows: self.size()?, cols: self.size()? },
            1 => LaunchSize::Reduce { rows: self.size()?, cols: self.size()? },
            _ => {
                let shared_bytes = self.size()?;
                let mut axes =
                    || Some([self.word()? as u32, self.word()? as u32, self.word()? as u32]);
                LaunchSize::Native { shared_bytes, blocks: axes()?, threads: axes()? }
            }
        })
    }

    fn argument(&mut self) -> Option<Argument<Place>> {
        let Some(&role) = ROLES.get(self.size()?) else {
            return self.scalar().map(Argument::Scalar);
        };
        let (data_type, len) = (self.data_type()?, self.size()?);
        Some(Argument::Range { start: self.place()?, data_type, len, role })
    }

    #[inline(always)]
    fn word(&mut self) -> Option<u64> {
        self.words.split_off_first().copied()
    }

    #[inline(always)]
    fn size(&mut self) -> Option<usize> {
        self.word().map(|word| word as usize)
    }

    #[inline(always)]
    fn place(&mut self) -> Option<Place> {
        let number = self.word()?;
        Some(Place { buffer: (self.buffer)(number)?, offset: self.size()? })
    }

    fn data_type(&mut self) -> Option<DataType> {
        DataType::from_code(self.word()?.try_into().ok()?)
    }

    fn scalar(&mut self) -> Option<Scalar> {
        let (data_type, bytes) = (self.data_type()?, self.word()?.to_ne_bytes());
        let bytes = &bytes[..data_type.size()];
        with_element!(data_type, T => Some(Scalar::new(bytemuck::pod_read_unaligned::<T>(bytes))), else None)
    }
}
