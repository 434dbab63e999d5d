//! Matrix products of the shapes that inference makes: few rows against large weights, and batches of small
//! ones.

use std::fmt;

use hotbay::{DataType, Element, Matmul, Result, bf16, f16};

use super::arrays::{compare, random};
use super::{Figure, Setting, Work, clock};

const TYPES: [DataType; 4] = [DataType::F32, DataType::Bf16, DataType::F16, DataType::I8];
const ROWS: [usize; 6] = [1, 2, 4, 8, 32, 256];
/// Each is `k` and `n`.
const WEIGHTS: [[usize; 2]; 4] = [[576, 576], [576, 3072], [4096, 4096], [576, 49152]];
/// Each is the heads, the queries, the width of a head and the keys of one attention.
const ATTENTIONS: [[usize; 4]; 3] = [[9, 1, 64, 512], [9, 128, 64, 128], [384, 24, 32, 24]];

/// Its name is like `product-f32-1x576x3072`, with `9of` before the sizes for a batch, and `-t` after them
/// if `b` is transposed. The result has the type of the factors, but i32 for i8.
#[derive(Clone, Copy)]
pub struct Product {
    data_type: DataType,
    batch: usize,
    sizes: [usize; 3],
    is_transposed: bool,
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { data_type, batch, sizes: [m, k, n], is_transposed } = *self;
        let batch = if batch > 1 { format!("{batch}of") } else { String::new() };
        write!(f, "product-{data_type}-{batch}{m}x{k}x{n}{}", if is_transposed { "-t" } else { "" })
    }
}

impl Product {
    pub fn all() -> impl Iterator<Item = Self> {
        let mut shapes = Vec::new();
        for [k, n] in WEIGHTS {
            shapes
                .extend(ROWS.into_iter().flat_map(|m| [false, true].map(|it| (1, [m, k, n], it))));
        }
        for [heads, queries, width, keys] in ATTENTIONS {
            shapes.extend([
                (heads, [queries, width, keys], true),
                (heads, [queries, keys, width], false),
            ]);
        }
        shapes.into_iter().flat_map(|(batch, sizes, is_transposed)| {
            TYPES.map(|data_type| Self { data_type, batch, sizes, is_transposed })
        })
    }

    pub fn run(self, setting: &Setting) -> Result<Figure> {
        match self.data_type {
            DataType::Bf16 => self.run_as::<bf16, bf16>(setting, bf16::EPSILON.into()),
            DataType::F16 => self.run_as::<f16, f16>(setting, f16::EPSILON.into()),
            DataType::I8 => self.run_as::<i8, i32>(setting, 0.0),
            _ => self.run_as::<f32, f32>(setting, 64.0 * f64::from(f32::EPSILON)),
        }
    }

    /// An element may be wrong by `epsilon` times the size of a large one.
    fn run_as<T, O>(self, setting: &Setting, epsilon: f64) -> Result<Figure>
    where
        T: Element + Into<f64>,
        O: Element + Into<f64>,
    {
        let (Self { batch, sizes: [m, k, n], is_transposed, .. }, stream) = (self, &setting.stream);
        let bytes = batch * ((m * k + k * n) * size_of::<T>() + m * n * size_of::<O>());
        setting.need_room(bytes)?;
        // Making the numbers would take longer than the benchmark, so they repeat after a prime count.
        let numbers = |len, seed| {
            random::<T>(100_003, seed).into_iter().cycle().take(len).collect::<Vec<_>>()
        };
        let (left, right) = (numbers(batch * m * k, 1), numbers(batch * k * n, 2));
        let (a, b, mut c) =
            (stream.upload(&left)?, stream.upload(&right)?, stream.alloc::<O>(batch * m * n)?);
        let shape = Matmul::new(m, k, n).batch(batch);
        let (shape, steps) =
            if is_transposed { (shape.transpose_b(), [1, k]) } else { (shape, [n, 1]) };
        let median = clock::median(|| {
            stream.matmul(shape, &a, &b, &mut c).and_then(|()| stream.synchronize())
        })?;
        compare(&stream.download(&c)?, 8.0 * epsilon * (k as f64).sqrt(), |index| {
            let (row, column) =
                (&left[index / n * k..], &right[index / (m * n) * k * n + index % n * steps[1]..]);
            (0..k).map(|inner| row[inner].into() * column[inner * steps[0]].into()).sum()
        })?;
        // With one row, reading the weights is all that counts.
        Ok(Figure::of(
            median,
            if m == 1 { Work::Bytes(bytes) } else { Work::Flops(2 * batch * m * k * n) },
        ))
    }
}
