//! The operands of named ops: where their elements lie, their seeded values, and how near two answers
//! must be.

use std::fmt;
use std::ops::Range;

use hotbay_plugin_api::DataType;
use serde::{Deserialize, Serialize};

use crate::number::{Number, decode, encode, sample};
use crate::random::Random;

/// Answers are decoded this many elements at a time.
const CHUNK: usize = 4096;

/// An operand's type, shape and strides.
///
/// Its *elements* are bytes with no gaps, last axis first. Its *image* is the bytes from its first
/// element to its last, as they lie in a buffer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Strided {
    /// The type of its elements.
    pub data_type: DataType,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The distance in elements between neighbours on each axis.
    pub strides: Vec<usize>,
}

impl Strided {
    /// One whose elements lie side by side.
    pub fn dense(data_type: DataType, shape: Vec<usize>) -> Self {
        Self { data_type, strides: vec![0; shape.len()], shape }.laid_out(1, 0, false)
    }

    /// The same shape with other strides. Neighbours are `step` apart on the innermost axis, and `padding`
    /// follows each row. The innermost axis is the last, unless the operand `is_transposed`.
    pub fn laid_out(&self, step: usize, padding: usize, is_transposed: bool) -> Self {
        let (mut strides, mut stride, rank) = (self.strides.clone(), step, self.shape.len());
        for axis in (0..rank).map(|it| if is_transposed { it } else { rank - 1 - it }) {
            strides[axis] = stride;
            stride = stride.saturating_mul(self.shape[axis].max(1)).saturating_add(padding);
        }
        Self { strides, ..self.clone() }
    }

    /// The number of its elements.
    pub fn count(&self) -> usize {
        self.shape.iter().fold(1, |count, &len| count.saturating_mul(len))
    }

    /// The size of its image.
    pub fn image_size(&self) -> usize {
        let reach =
            |(&len, &stride): (&usize, &usize)| len.saturating_sub(1).saturating_mul(stride);
        let last = self.shape.iter().zip(&self.strides).map(reach).fold(0, usize::saturating_add);
        if self.count() == 0 {
            0
        } else {
            last.saturating_add(1).saturating_mul(self.data_type.size())
        }
    }

    /// The size of its image or of its elements, whichever is greater.
    pub fn bytes(&self) -> usize {
        self.image_size().max(self.count().saturating_mul(self.data_type.size()))
    }

    /// The runs of its image that hold its elements, in their order.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let (mut outer, mut len, size) = (self.shape.len(), 1, self.data_type.size());
        while outer > 0 && (self.shape[outer - 1] == 1 || self.strides[outer - 1] == len) {
            outer -= 1;
            len *= self.shape[outer];
        }
        (0..self.count() / len.max(1)).map(move |mut rest| {
            let mut start = 0;
            for axis in (0..outer).rev() {
                start += rest % self.shape[axis] * self.strides[axis];
                rest /= self.shape[axis];
            }
            start * size..(start + len) * size
        })
    }

    /// Writes elements into an image, and leaves its gaps alone.
    pub fn scatter(&self, mut elements: &[u8], image: &mut [u8]) {
        for run in self.runs() {
            let these;
            (these, elements) = elements.split_at(run.len());
            image[run].copy_from_slice(these);
        }
    }

    /// The elements of an image.
    pub fn gather(&self, image: &[u8]) -> Vec<u8> {
        let mut elements = Vec::with_capacity(self.count() * self.data_type.size());
        for run in self.runs() {
            elements.extend_from_slice(&image[run]);
        }
        elements
    }

    /// Floats between -2 and 2, small integers, or indices `below` a bound.
    pub fn seeded(&self, seed: u64, below: Option<i64>) -> Vec<u8> {
        let (data_type, mut random) = (self.data_type, Random::new(seed));
        if data_type.is_float() {
            return sample(data_type, self.count(), seed);
        }
        let is_signed = data_type.name().starts_with('i');
        let most = (1_i64 << (8 * data_type.size() - usize::from(is_signed)).min(52)) - 1;
        let (least, most) = match below {
            Some(bound) => (0, most.min(bound - 1)),
            None => (if is_signed { -15 } else { 0 }, 15),
        };
        let mut one = || least + random.within(0..=(most - least) as usize) as i64;
        encode(data_type, (0..self.count()).map(|_| one() as f64))
    }

    /// Whether all these elements are integers in the range.
    pub fn holds_only(&self, elements: &[u8], range: Range<i128>) -> bool {
        let is_within = |number: &Number| matches!(number, Number::Whole(it) if range.contains(it));
        decode(self.data_type, elements).iter().all(is_within)
    }

    /// The place on each axis of the element with this number.
    pub fn place(&self, mut index: usize) -> Vec<usize> {
        let mut place = self.shape.clone();
        for len in place.iter_mut().rev() {
            (index, *len) = (index / *len, index % *len);
        }
        place
    }

    /// The number of the first element that is all `bytes[i]` in `runs[i]`, for both runs.
    pub fn first_unwritten(&self, runs: [&[u8]; 2], bytes: [u8; 2]) -> Option<usize> {
        let [first, second] = runs.map(|elements| elements.chunks_exact(self.data_type.size()));
        let is_all = |element: &[u8], byte| element.iter().all(|&it| it == byte);
        first.zip(second).position(|(a, b)| is_all(a, bytes[0]) && is_all(b, bytes[1]))
    }

    /// Says where two sets of its elements first differ. Integers must be equal. A float may be off by
    /// `tolerance` times the sum of its own size and the mean size, since small answers come of large
    /// terms that cancel.
    pub fn difference(&self, got: &[u8], wanted: &[u8], tolerance: f64) -> Option<String> {
        if got == wanted {
            return None;
        }
        let numbers = |bytes| {
            let chunks = <[u8]>::chunks(bytes, CHUNK * self.data_type.size());
            chunks.flat_map(|chunk| decode(self.data_type, chunk))
        };
        let size = |number| if let Number::Real { scale, .. } = number { scale } else { 0.0 };
        let mean = numbers(wanted).map(size).filter(|it| it.is_finite()).sum::<f64>()
            / self.count() as f64;
        let differ = |pair: &(Number, Number)| match *pair {
            (Number::Whole(a), Number::Whole(b)) => a != b,
            (Number::Real { value: a, .. }, Number::Real { value: b, .. }) => {
                let is_near = b.is_finite() && (a - b).abs() <= tolerance * (b.abs() + mean);
                !(is_near || a == b || a.is_nan() && b.is_nan())
            }
            _ => unreachable!("both are of one type"),
        };
        let (index, (a, b)) =
            numbers(got).zip(numbers(wanted)).enumerate().find(|(_, it)| differ(it))?;
        Some(format!("{a} at {:?}, not {b}", self.place(index)))
    }
}

impl fmt::Display for Strided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.data_type, self.shape)?;
        if self.runs().nth(1).is_some() { write!(f, " by {:?}", self.strides) } else { Ok(()) }
    }
}
