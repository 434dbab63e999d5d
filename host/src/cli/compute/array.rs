//! A dense array in the host's memory, in C order.

use std::fmt;

use hotbay::{Buffer, Code, DataType, Element, Error, Result, Stream};

pub struct Array {
    /// What messages call it.
    pub name: String,
    pub data_type: DataType,
    pub shape: Vec<usize>,
    /// The elements, in words so that they are aligned for every type.
    words: Vec<u64>,
}

/// The number of elements, unless it overflows.
pub fn count(shape: &[usize]) -> Option<usize> {
    if shape.contains(&0) {
        Some(0)
    } else {
        shape.iter().try_fold(1, |all: usize, &one| all.checked_mul(one))
    }
}

/// The shape that all of `shapes` broadcast to.
pub fn broadcast(shapes: &[&[usize]]) -> Option<Vec<usize>> {
    let rank = shapes.iter().map(|shape| shape.len()).max()?;
    let axis = |from_end: usize| {
        let mut sizes = shapes.iter().filter_map(|shape| shape.iter().nth_back(from_end));
        sizes.try_fold(1, |all, &one| {
            if all == 1 { Some(one) } else { (one == 1 || one == all).then_some(all) }
        })
    };
    (0..rank).rev().map(axis).collect()
}

pub fn mismatch(what: &str, arrays: &[&Array], help: &str) -> Error {
    let arrays: Vec<_> = arrays.iter().map(|array| format!("{} is {array}", array.name)).collect();
    Error::new(Code::INVALID_ARGUMENT, format!("{what}: {}", arrays.join(", and ")), help)
}

/// Fails unless all have one type.
pub fn common_type(arrays: &[&Array]) -> Result<DataType> {
    match arrays.iter().all(|array| array.data_type == arrays[0].data_type) {
        true => Ok(arrays[0].data_type),
        false => {
            Err(mismatch("the types differ", arrays, "save them with one dtype, using `astype`"))
        }
    }
}

/// Stretches arrays of one type to one shape.
pub fn align(arrays: Vec<Array>) -> Result<Vec<Array>> {
    let all: Vec<_> = arrays.iter().collect();
    common_type(&all)?;
    let shape = broadcast(&all.iter().map(|array| &array.shape[..]).collect::<Vec<_>>());
    let shape = shape.ok_or_else(|| {
        mismatch("the shapes do not match", &all, "give them one shape, or shapes that broadcast")
    })?;
    arrays.into_iter().map(|array| array.stretch(&shape)).collect()
}

impl Array {
    pub fn zeros(name: &str, data_type: DataType, shape: Vec<usize>) -> Result<Self> {
        let bytes = count(&shape).and_then(|len| len.checked_mul(data_type.size()));
        let words = bytes.and_then(|bytes| bytemuck::try_zeroed_vec(bytes.div_ceil(8)).ok());
        let words = words.ok_or_else(|| {
            Error::new(
                Code::OUT_OF_MEMORY,
                format!("{name}, of shape {shape:?}, does not fit in memory"),
                "use smaller arrays",
            )
        })?;
        Ok(Self { name: name.to_owned(), data_type, shape, words })
    }

    pub fn len(&self) -> usize {
        count(&self.shape).expect("its elements were allocated")
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len() * self.data_type.size()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let len = self.bytes().len();
        &mut bytemuck::cast_slice_mut(&mut self.words)[..len]
    }

    pub fn elements<T: Element>(&self) -> &[T] {
        &bytemuck::cast_slice(&self.words)[..self.len()]
    }

    pub fn elements_mut<T: Element>(&mut self) -> &mut [T] {
        let len = self.len();
        &mut bytemuck::cast_slice_mut(&mut self.words)[..len]
    }

    pub fn upload<T: Element>(&self, stream: &Stream) -> Result<Buffer<T>> {
        stream.upload(self.elements())
    }

    /// Elements from one index to the next, along each axis.
    fn steps(&self) -> Vec<usize> {
        (0..self.shape.len()).map(|axis| count(&self.shape[axis + 1..]).unwrap_or(0)).collect()
    }

    /// The same elements with the axes in reverse order.
    pub fn transposed(self) -> Result<Self> {
        let reversed = |axes: &[usize]| axes.iter().rev().copied().collect::<Vec<_>>();
        self.gather(reversed(&self.shape), &reversed(&self.steps()))
    }

    /// Repeats it along the axes that `shape`, which it broadcasts to, adds or lengthens.
    pub fn stretch(self, shape: &[usize]) -> Result<Self> {
        if self.shape == shape {
            return Ok(self);
        }
        let own = self
            .steps()
            .into_iter()
            .zip(&self.shape)
            .map(|(step, &size)| if size == 1 { 0 } else { step });
        let steps: Vec<_> =
            std::iter::repeat_n(0, shape.len() - self.shape.len()).chain(own).collect();
        self.gather(shape.to_vec(), &steps)
    }

    fn gather(&self, shape: Vec<usize>, steps: &[usize]) -> Result<Self> {
        let mut result = Self::zeros(&self.name, self.data_type, shape.clone())?;
        let (source, size) = (self.bytes(), self.data_type.size());
        let (mut index, mut at) = (vec![0; shape.len()], 0);
        for element in result.bytes_mut().chunks_exact_mut(size) {
            element.copy_from_slice(&source[at * size..][..size]);
            for axis in (0..shape.len()).rev() {
                index[axis] += 1;
                at += steps[axis];
                if index[axis] < shape[axis] {
                    break;
                }
                at -= steps[axis] * std::mem::take(&mut index[axis]);
            }
        }
        Ok(result)
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.data_type, self.shape)
    }
}
