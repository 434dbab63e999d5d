//! Which cases each op is tried on.
//!
//! A backend's faults hide in the paths that it takes for some calls only: for a type, a flag, a
//! layout or a class of sizes. So for every type, small sizes and each long axis meet every
//! combination of any three flags. Costlier classes of sizes meet fewer.

use hotbay_plugin_api::{DataType, OpName};

use crate::case::{Case, Shape, TWINNED, Types, Values};
use crate::product::{Product, Scale};
use crate::random::Random;
use crate::real::SPECIALS;

/// Sizes from here on are past the blocking of real libraries, whose blocks reach 1,024.
const LONG: usize = 1101;
/// A long size that is a whole number of any common tile.
const LONG_AND_ROUND: usize = 1280;
/// Sizes from here on are past the few rows or columns that libraries treat apart.
const MEDIUM: usize = 41;
/// Long enough to be split among threads or blocks. Only f32 gets it, to keep the suite quick.
const VERY_LONG: usize = 300_007;
/// Too long for an index of 16 bits.
const PAST_16_BITS: usize = 65_599;

/// One of 16 ways to set eight flags, among which any three flags take all their combinations.
/// Among the first 8, any two of the first seven flags do.
#[derive(Clone, Copy)]
struct Variation(usize);

const VARIATIONS: usize = 16;

#[derive(Clone, Copy)]
enum Flag {
    TransposeA,
    TransposeB,
    Beta,
    Batch,
    Alpha,
    Gaps,
    Misaligned,
    /// The sizes are whole tiles.
    Round,
}

impl Variation {
    fn has(self, flag: Flag) -> bool {
        // No three of these masks cancel, nor any two of the first seven in their low three bits.
        const MASKS: [usize; 8] = [1, 2, 4, 7, 11, 13, 14, 8];
        (self.0 & MASKS[flag as usize]).count_ones() % 2 == 1
    }
}

/// Collects the cases of one op and one pair of types.
struct Suite {
    types: Types,
    random: Random,
    cases: Vec<Case>,
}

impl Suite {
    fn new(types: Types, seed: u64) -> Self {
        Self { types, random: Random::new(seed), cases: Vec::new() }
    }

    fn add(&mut self, shape: Shape, values: Values, is_aligned: bool) {
        self.cases.push(Case { shape, types: self.types, values, is_aligned });
    }

    fn add_both_ways(&mut self, shapes: impl IntoIterator<Item = Shape>, values: Values) {
        for shape in shapes {
            self.add(shape, values, false);
            self.add(shape, values, true);
        }
    }

    fn product(&mut self, sizes: [usize; 3], variation: Variation, batch: usize) -> Product {
        let beta = [Scale::One, Scale::Other, Scale::Other][self.random.within(0..=2)];
        let mut product = Product {
            batch: if variation.has(Flag::Batch) { batch } else { 1 },
            transposes: [Flag::TransposeA, Flag::TransposeB].map(|flag| variation.has(flag)),
            alpha: if variation.has(Flag::Alpha) { Scale::Other } else { Scale::One },
            beta: if variation.has(Flag::Beta) { beta } else { Scale::Zero },
            ..Product::plain(sizes)
        };
        let gaps = if variation.has(Flag::Round) { [8, 16, 8] } else { [3, 2, 1] };
        product = product.laid_out(if variation.has(Flag::Gaps) { gaps } else { [0; 3] });
        match self.random.within(0..=5) {
            _ if product.batch == 1 => {}
            shared @ (0 | 1) => product.strides[shared] = 0,
            2 if variation.has(Flag::Gaps) => product = (0..3).fold(product, Product::side_by_side),
            _ => {}
        }
        product
    }

    /// Adds a product for each variation. Its sizes are drawn up to `most`, but 1 stays 1, and
    /// [`MEDIUM`] and [`LONG`] are least sizes.
    fn add_products(&mut self, most: [usize; 3], variations: impl IntoIterator<Item = usize>) {
        for variation in variations.into_iter().map(Variation) {
            let sizes = most.map(|most| match (most, variation.has(Flag::Round)) {
                (0 | 1, _) => most,
                (MEDIUM, false) => MEDIUM + 2 * self.random.within(0..=3),
                (LONG, true) => LONG_AND_ROUND,
                (LONG, false) => LONG + 2 * self.random.within(0..=15),
                (_, true) => self.random.within(most.div_ceil(2)..=most).next_power_of_two(),
                (_, false) => self.random.within(most.div_ceil(2)..=most) | 1,
            });
            let product = self.product(sizes, variation, 2);
            self.add(Shape::Matmul(product), Values::Exact, !variation.has(Flag::Misaligned));
        }
    }

    /// Adds a product of any sizes, with about `most` multiplications at most.
    fn add_any_product(&mut self, variation: Variation, most: usize) {
        let (mut sizes, mut left) = ([0; 3], most);
        for size in &mut sizes {
            *size = self.random.size(left.min(LONG));
            left /= *size;
        }
        sizes.rotate_left(self.random.within(0..=2));
        let batch = self.random.within(2..=5);
        let product = self.product(sizes, variation, batch);
        self.add(Shape::Matmul(product), Values::Exact, !variation.has(Flag::Misaligned));
    }

    fn add_exact_products(&mut self) {
        let (all, pairs, turned) = (0..VARIATIONS, 0..VARIATIONS / 2, |mut sizes: [_; 3], by| {
            sizes.rotate_left(by);
            sizes
        });
        self.add_products([7; 3], all.clone());
        self.add_products([31; 3], all.clone());
        self.add_products([1; 3], [0, 5, 15]);
        self.add_products([3, 0, 3], [0, 5, 15]);
        // The thin products of a narrow integer are shared out between its two types of output.
        let (input, output) = self.types;
        let is_shared = !input.is_float() && input != input.widened();
        let is_own =
            |index: &usize| !is_shared || index.count_ones().is_multiple_of(2) == (input == output);
        for axis in 0..3 {
            self.add_products(turned([LONG, 3, 3], axis), all.clone().filter(is_own));
            self.add_products(turned([1, 19, 19], axis), all.clone().filter(is_own));
            self.add_products(turned([1, LONG, 3], axis), pairs.clone().filter(is_own));
            self.add_products(turned([1, 3, LONG], axis), pairs.clone().filter(is_own));
            self.add_products(turned([1, 1, LONG], axis), [0, 7]);
        }
        for variation in all.map(Variation) {
            self.add_any_product(variation, 20_000);
        }
        // The variations give gaps to all operands or to none.
        for (index, variation) in pairs.map(Variation).enumerate() {
            let mut gaps = [index / 3 % 2 * 2; 3];
            gaps[index % 3] ^= 2;
            let product = self.product([5, 7, 3], variation, 2).laid_out(gaps);
            self.add(Shape::Matmul(product), Values::Exact, true);
        }
        for variation in
            [1, 2, 4, 7].into_iter().step_by(if input.is_float() { 1 } else { 3 }).map(Variation)
        {
            let product = self.product([2, 3, 2], variation, LONG);
            self.add(Shape::Matmul(product), Values::Exact, true);
        }

        // Libraries pack and share out only what is large on two or three axes. That costs most, so
        // f32 gets the largest, and integers the smallest. Variations 0 and 3 have no batch.
        let cube = match input {
            DataType::F32 => 300,
            input if input.is_float() => 150,
            _ => return self.add_products([67; 3], [0, 7]),
        };
        self.add_products([cube; 3], [0, 3, 7, 12]);
        for axis in 0..3 {
            self.add_products(turned([300, 300, MEDIUM], axis), [axis % 2 * 3]);
            self.add_products(turned([LONG, MEDIUM, MEDIUM], axis), [5, 6]);
            self.add_products(turned([1, LONG, MEDIUM], axis), [3]);
            self.add_products(turned([1, MEDIUM, LONG], axis), [0]);
        }
        if input == DataType::F32 {
            // A model's weights are `b`, which lies either way.
            self.add_products([MEDIUM, LONG, LONG], [0, 3]);
        }
    }

    /// The longest array that these types are tried on.
    fn longest(&self) -> usize {
        match self.types.0 {
            DataType::F32 => VERY_LONG,
            input if input.is_float() || input.size() == 1 => PAST_16_BITS,
            _ => 2 * LONG,
        }
    }
}

/// Makes an element-wise op's shape from a length, or a reduction's from rows and columns.
enum Family {
    Product,
    Elementwise(fn(usize) -> Shape),
    Reduction(fn(usize, usize) -> Shape),
}

fn family(op: &OpName) -> Option<Family> {
    let families = [
        (OpName::MATMUL, Family::Product),
        (OpName::ADD, Family::Elementwise(Shape::Add)),
        (OpName::MUL, Family::Elementwise(Shape::Mul)),
        (OpName::AXPY, Family::Elementwise(Shape::Axpy)),
        (OpName::SUM, Family::Reduction(Shape::Sum)),
        (OpName::MAX, Family::Reduction(Shape::Max)),
    ];
    families.into_iter().find(|(name, _)| name == op).map(|(_, family)| family)
}

/// A product of these types is the one pair that programs know beyond the usual ones. A backend may lack it.
pub const NARROW_PRODUCT: Types = (DataType::I8, DataType::I32);

/// The cases of [`Values::Exact`], whose judging is quick. A float never becomes an integer, nor an
/// integer a float, nor a float a narrower one: such types have no such cases.
pub fn exact_cases(op: &OpName, types @ (input, output): Types) -> Vec<Case> {
    let mut suite = Suite::new(types, (16 * input.code() + output.code()).into());
    let are_integers = !input.is_float() && !output.is_float();
    match family(op).filter(|_| are_integers || [input, input.widened()].contains(&output)) {
        None => {}
        Some(Family::Product) => suite.add_exact_products(),
        Some(Family::Elementwise(shape)) => {
            let lens = [1, 2, 7, TWINNED, 64, 67, 258, 517, LONG + 2, LONG_AND_ROUND, 4099];
            suite.add_both_ways(lens.map(shape), Values::Exact);
            suite.add(shape(suite.longest()), Values::Exact, true);
        }
        Some(Family::Reduction(shape)) => {
            let (odd, round) = (LONG + 2, LONG_AND_ROUND);
            let sizes = [(1, 1), (1, 67), (67, 1), (3, 7), (16, 16), (5, 66), (37, 131), (1, 4099)];
            let long = [(1, round), (3, odd), (4, round), (odd, 1), (odd, 3), (round, 4)];
            let empty = (*op == OpName::SUM).then_some((3, 0));
            let sizes = sizes.into_iter().chain(long).chain(empty);
            suite.add_both_ways(sizes.map(|(rows, cols)| shape(rows, cols)), Values::Exact);
            suite.add(shape(1, suite.longest()), Values::Exact, true);
            // These are dear, so the types take turns to have them aligned.
            let is_aligned = input.code().is_multiple_of(2);
            suite.add(shape(odd, MEDIUM), Values::Exact, is_aligned);
            suite.add(shape(MEDIUM, odd), Values::Exact, !is_aligned);
        }
    }
    suite.cases
}

/// The cases with fractions, NaN and infinities. Each is judged against a plain loop.
pub fn real_cases(op: &OpName, types @ (input, _): Types) -> Vec<Case> {
    let mut suite = Suite::new(types, 0);
    let very_long = (input == DataType::F32).then_some(VERY_LONG);
    match family(op) {
        None => {}
        Some(Family::Product) => {
            // A device may take only whole tiles, so each variation has such a shape too.
            for sizes in [[3, 5, 7], [16, 16, 16]] {
                for variation in (0..VARIATIONS).map(Variation) {
                    let product = Shape::Matmul(suite.product(sizes, variation, 3));
                    suite.add(product, Values::Real, !variation.has(Flag::Misaligned));
                }
            }
            let sizes = [[1, 1, 1], [1, 517, 1], [1, 19, 37], [37, 19, 1], [2, 0, 3], [33, 65, 17]];
            let sizes = sizes.into_iter().chain(very_long.map(|_| [131, 67, 133]));
            suite.add_both_ways(sizes.map(|it| Shape::Matmul(Product::plain(it))), Values::Real);
        }
        Some(Family::Elementwise(shape)) => {
            let lens = [1, 7, TWINNED, 64, 67, 4099].into_iter().chain(very_long);
            suite.add_both_ways(lens.map(shape), Values::Real);
            let pairs = input.is_float().then(|| shape(SPECIALS.len().pow(2)));
            suite.add_both_ways(pairs, Values::Special);
        }
        Some(Family::Reduction(shape)) => {
            let sizes = [(1, 1), (3, 7), (16, 16), (67, 1), (5, 67), (1, 4099)].into_iter();
            let sizes = sizes.chain((*op == OpName::SUM).then_some((3, 0)));
            let sizes = sizes.chain(very_long.map(|cols| (1, cols)));
            suite.add_both_ways(sizes.map(|(rows, cols)| shape(rows, cols)), Values::Real);
            suite.add_both_ways([shape(3, 37)], Values::Negative);
            suite.add_both_ways(input.is_float().then(|| shape(37, 37)), Values::Special);
        }
    }
    suite.cases
}

/// An exact case of any shape, another for each seed. The types must have [`exact_cases`].
pub fn random_case(op: &OpName, types: Types, seed: u64) -> Option<Case> {
    let mut suite = Suite::new(types, seed);
    let variation = Variation(suite.random.within(0..=VARIATIONS - 1));
    let (len, rows) = (suite.random.size(VERY_LONG), suite.random.size(LONG));
    let is_aligned = !variation.has(Flag::Misaligned);
    match family(op)? {
        Family::Product => suite.add_any_product(variation, 1 << 25),
        Family::Elementwise(shape) => suite.add(shape(len), Values::Exact, is_aligned),
        Family::Reduction(shape) => {
            suite.add(shape(rows, len.div_ceil(rows)), Values::Exact, is_aligned);
        }
    }
    suite.cases.pop()
}

/// An exact product for which a library packs its operands and uses its threads. Its sizes are
/// whole tiles for an odd `index`, and its flags and values differ from those of its neighbours.
pub fn large_product(types: Types, index: usize) -> Case {
    let mut suite = Suite::new(types, index as u64);
    suite.add_products(
        [if types.0.is_float() { 500 } else { 120 }; 3],
        [index % 2 * 8 + index / 2 % 8],
    );
    suite.cases.remove(0)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn any_three_flags_take_all_their_combinations() {
        use Flag::*;
        let flags = [TransposeA, TransposeB, Beta, Batch, Alpha, Gaps, Misaligned, Round];
        for first in 0..flags.len() {
            for (second, third) in (0..first).flat_map(|it| (0..it).map(move |third| (it, third))) {
                let set = |index| [first, second, third].map(|it| Variation(index).has(flags[it]));
                assert_eq!((0..VARIATIONS).map(set).collect::<HashSet<_>>().len(), 8);
            }
        }
    }

    #[test]
    fn a_shrunk_case_is_within_its_bound_and_keeps_its_remainders() {
        let types = (DataType::F32, DataType::F32);
        let view = Product { leading: [1 << 40; 3], ..Product::plain([5, 7, 9]) };
        for product in [Product::plain([1, 4096, 128_257]), Product::plain([70_001; 3]), view] {
            let case = Case {
                shape: Shape::Matmul(product),
                types,
                values: Values::Exact,
                is_aligned: true,
            };
            let shrunk = case.shrunk_to(1 << 20);
            let Shape::Matmul(smaller) = shrunk.shape else { unreachable!() };
            assert!(shrunk.cost() <= 1 << 20, "{shrunk}");
            assert_eq!(smaller.sizes.map(|size| size % 64), product.sizes.map(|size| size % 64));
        }
    }
}
