//! The integer arithmetic of shapes and bounds. It cannot overflow, divide by zero or recurse deeply.

const MOST_CHARACTERS: usize = 200;
const MOST_NESTING: usize = 16;

/// The most axes and integer attributes that one op can name.
pub(super) const MOST_VARIABLES: usize = 24;

/// The value of each variable, by its slot.
pub(super) type Values = [i64; MOST_VARIABLES];

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub(super) enum Expression {
    Number(i64),
    Variable(usize),
    Binary(Operator, Box<[Expression; 2]>),
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub(super) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Min,
    Max,
    Equal,
    Unequal,
    AtMost,
    AtLeast,
    Less,
    Greater,
}

use Operator::*;

/// A symbol that starts another comes after that other.
const COMPARISONS: &[(&str, Operator)] =
    &[("==", Equal), ("!=", Unequal), ("<=", AtMost), (">=", AtLeast), ("<", Less), (">", Greater)];
const SUMS: &[(&str, Operator)] = &[("+", Add), ("-", Subtract)];
const PRODUCTS: &[(&str, Operator)] = &[("*", Multiply), ("/", Divide), ("%", Remainder)];

pub(super) fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.len() <= 64
        && text.chars().all(is_in_word)
}

fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

impl Expression {
    /// Reads a number's expression, or a comparison of two. A variable's slot is its place in `names`.
    pub(super) fn parse(text: &str, names: &[String], is_comparison: bool) -> Result<Self, String> {
        if text.len() > MOST_CHARACTERS {
            return Err(format!("an expression has more than {MOST_CHARACTERS} characters"));
        }
        let mut parser = Parser { rest: text, names, depth: 0 };
        let parsed = parser.sum().and_then(|mut whole| {
            if is_comparison {
                let operator =
                    parser.operator(COMPARISONS).ok_or_else(|| parser.wants("a comparison"))?;
                whole = Self::Binary(operator, Box::new([whole, parser.sum()?]));
            }
            if parser.rest.trim().is_empty() { Ok(whole) } else { Err(parser.wants("the end")) }
        });
        parsed.map_err(|why| format!("in {text:?}, {why}"))
    }

    /// A bit for the slot of each variable in it.
    pub(super) fn variables(&self) -> u32 {
        match self {
            Self::Number(_) => 0,
            Self::Variable(slot) => 1 << slot,
            Self::Binary(_, sides) => sides[0].variables() | sides[1].variables(),
        }
    }

    /// It is `None` after an overflow or a division by zero. A comparison gives 1 or 0. Division
    /// leaves a remainder that is never negative.
    #[inline]
    pub(super) fn value(&self, values: &Values) -> Option<i64> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Variable(slot) => Some(values[*slot]),
            Self::Binary(operator, sides) => operator.apply(sides, values),
        }
    }
}

impl Operator {
    fn apply(self, [left, right]: &[Expression; 2], values: &Values) -> Option<i64> {
        let (a, b) = (left.value(values)?, right.value(values)?);
        match self {
            Add => a.checked_add(b),
            Subtract => a.checked_sub(b),
            Multiply => a.checked_mul(b),
            Divide => a.checked_div_euclid(b),
            Remainder => a.checked_rem_euclid(b),
            Min => Some(a.min(b)),
            Max => Some(a.max(b)),
            Equal => Some((a == b).into()),
            Unequal => Some((a != b).into()),
            AtMost => Some((a <= b).into()),
            AtLeast => Some((a >= b).into()),
            Less => Some((a < b).into()),
            Greater => Some((a > b).into()),
        }
    }
}

struct Parser<'a> {
    rest: &'a str,
    names: &'a [String],
    depth: usize,
}

type Parsed = Result<Expression, String>;

impl Parser<'_> {
    fn wants(&self, what: &str) -> String {
        match self.rest.trim() {
            "" => format!("{what} is missing at the end"),
            rest => format!("{what} was expected at {rest:?}"),
        }
    }

    fn takes(&mut self, symbol: &str) -> bool {
        self.rest.trim_start().strip_prefix(symbol).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, symbol: &str) -> Result<(), String> {
        if self.takes(symbol) { Ok(()) } else { Err(self.wants(&format!("`{symbol}`"))) }
    }

    fn operator(&mut self, choices: &[(&str, Operator)]) -> Option<Operator> {
        choices.iter().find(|(symbol, _)| self.takes(symbol)).map(|&(_, operator)| operator)
    }

    fn chain(&mut self, choices: &[(&str, Operator)], part: fn(&mut Self) -> Parsed) -> Parsed {
        let mut whole = part(self)?;
        while let Some(operator) = self.operator(choices) {
            whole = Expression::Binary(operator, Box::new([whole, part(self)?]));
        }
        Ok(whole)
    }

    fn sum(&mut self) -> Parsed {
        self.depth += 1;
        if self.depth > MOST_NESTING {
            return Err(format!("parentheses nest more than {MOST_NESTING} deep"));
        }
        let sum = self.chain(SUMS, |parser| parser.chain(PRODUCTS, Self::atom));
        self.depth -= 1;
        sum
    }

    fn atom(&mut self) -> Parsed {
        if self.takes("(") {
            return self.sum().and_then(|inner| self.expect(")").map(|()| inner));
        }
        let text = self.rest.trim_start();
        let (word, rest) = text.split_at(text.find(|c| !is_in_word(c)).unwrap_or(text.len()));
        if word.is_empty() {
            return Err(self.wants("a name or a number"));
        }
        self.rest = rest;
        if matches!(word, "min" | "max") && self.takes("(") {
            let sides = [self.sum()?, self.expect(",").and_then(|()| self.sum())?];
            self.expect(")")?;
            return Ok(Expression::Binary(if word == "min" { Min } else { Max }, Box::new(sides)));
        }
        if !is_name(word) {
            let number = word.parse().map_err(|_| format!("{word} is no number of 64 bits"))?;
            return Ok(Expression::Number(number));
        }
        let slot = self.names.iter().position(|name| name == word);
        slot.map(Expression::Variable).ok_or_else(|| {
            format!("`{word}` is no integer attribute, and stands alone in no operand's shape")
        })
    }
}
