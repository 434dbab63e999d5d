//! Reads a portable body as far as is needed to make it mean the same in C, C++ and OpenCL C.
//!
//! It finds the names that the body declares, and its `return` statements. It is no parser: whatever it
//! does not recognise passes through, for the backend's compiler to judge.

use std::collections::BTreeSet;

/// The prefix that turns another language's keyword into an ordinary name.
const RENAMED: &str = "hb_word_";

/// Words that are ordinary names in C, and mean something to C++, OpenCL C, GCC or the prelude.
const FOREIGN_WORDS: &str = "alignas alignof and and_eq asm bitand bitor bool catch char8_t \
    char16_t char32_t class co_await co_return co_yield compl concept const_cast consteval constexpr \
    constinit decltype defined delete dynamic_cast explicit export false friend mutable namespace new \
    noexcept not not_eq nullptr operator or or_eq private protected public reinterpret_cast requires \
    static_assert static_cast template this thread_local throw true try typeid typename typeof using \
    virtual wchar_t xor xor_eq constant generic global half kernel local pipe read_only read_write \
    write_only vec_step uniform image1d_t image1d_array_t image1d_buffer_t image2d_t image2d_array_t \
    image2d_depth_t image2d_array_depth_t image3d_t i8 i16 i32 i64 u8 u16 u32 u64 f32 f64";

/// C's keywords that do not start a type.
const PLAIN_KEYWORDS: &str = "auto break case const continue default do else extern for if inline \
    register restrict return sizeof static switch typedef volatile while";
/// C's keywords that a newly declared name may follow.
const TYPE_KEYWORDS: &str =
    "char double enum float goto int long short signed struct union unsigned void _Bool";

fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word)
}

fn is_name(token: &str) -> bool {
    token.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && !is_among(PLAIN_KEYWORDS, token)
        && !is_among(TYPE_KEYWORDS, token)
}

/// What a pair of braces holds.
#[derive(PartialEq)]
enum Block {
    Statements,
    /// A function within the body, as GCC and C++ allow.
    Function,
    /// Either, as after a macro. A `return` with a value is then taken for a function's.
    Unknown,
}

pub(super) struct Body<'a> {
    text: &'a str,
    /// Words, numbers, strings and single signs, each with its offset. Comments are left out.
    tokens: Vec<(usize, &'a str)>,
    /// The parameters' names, and those that the body declares.
    declared: BTreeSet<&'a str>,
    /// Those of them that it declares as functions.
    functions: BTreeSet<&'a str>,
}

impl<'a> Body<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let (declared, functions) = Default::default();
        let mut body = Self { text, tokens: tokens(text), declared, functions };
        body.find_declarations();
        body
    }

    pub(super) fn declare(&mut self, name: &'a str) {
        self.declared.insert(name);
    }

    /// The token at `index`, which may have wrapped below 0. Outside the body it is empty.
    fn token(&self, index: usize) -> &'a str {
        self.tokens.get(index).map_or("", |&(_, token)| token)
    }

    /// Whether the token at `index` is a type, so that a name after it is being declared.
    fn is_type(&self, index: usize) -> bool {
        let token = self.token(index);
        is_among(TYPE_KEYWORDS, token)
            || crate::DataType::ALL.iter().any(|known| known.name() == token)
            || is_name(token) && is_name(self.token(index + 1))
    }

    fn find_declarations(&mut self) {
        // For each open bracket: whether a declaration is under way, whether a name is due, and whether
        // a comma there continues a declaration, as it does not in a list of parameters.
        let mut levels = vec![(false, false, true)];
        let mut in_directive_until = 0;
        for (index, (offset, token)) in self.tokens.clone().into_iter().enumerate() {
            if token == "#" {
                let rest = &self.text[offset..];
                in_directive_until = offset + rest.find('\n').unwrap_or(rest.len());
            }
            if offset < in_directive_until {
                continue;
            }
            let (next, depth) = (self.token(index + 1), levels.len());
            let (is_declaring, is_name_due, has_lists) = &mut levels[depth - 1];
            match token {
                "(" | "[" | "{" => {
                    // The members of an `enum` are declared with no type before them.
                    let before = [1, 2].map(|back| self.token(index.wrapping_sub(back)));
                    let is_enum = token == "{" && before.contains(&"enum");
                    *is_name_due &= token == "{";
                    levels.push((is_enum, is_enum, token == "{" || before[0] == "for"));
                }
                ")" | "]" | "}" => levels.truncate((depth - 1).max(1)),
                "," => *is_name_due = *is_declaring && *has_lists,
                ";" => (*is_declaring, *is_name_due) = (false, false),
                "*" | "const" | "restrict" | "volatile" => {}
                _ if *is_name_due && is_name(token) && (!is_name(next) && next != "*") => {
                    *is_name_due = false;
                    self.declared.insert(token);
                    self.functions.extend((next == "(").then_some(token));
                }
                _ if self.is_type(index) => (*is_declaring, *is_name_due) = (true, true),
                _ => *is_name_due = false,
            }
        }
    }

    /// Whether the body indexes a `name` that it has not declared itself.
    pub(super) fn indexes(&self, name: &str) -> bool {
        let is_indexed = |index: usize| {
            (self.token(index), self.token(index + 1)) == (name, "[")
                && ![".", ">"].contains(&self.token(index.wrapping_sub(1)))
        };
        !self.declared.contains(name) && (0..self.tokens.len()).any(is_indexed)
    }

    /// What a name is called in the translated text. A foreign word keeps its own language's meaning
    /// unless it is declared.
    pub(super) fn spelling(&self, name: &str) -> String {
        let is_renamed = self.declared.contains(name) && is_among(FOREIGN_WORDS, name);
        if is_renamed { format!("{RENAMED}{name}") } else { name.to_owned() }
    }

    /// The declared names that some compiler's macro could change, as `linux` or `M_PI`. A variable
    /// may share its name with a function that `is_provided`, whose macro acts only on calls.
    pub(super) fn names_to_free(&self, is_provided: impl Fn(&str) -> bool) -> Vec<&'a str> {
        let is_open = |name: &&str| {
            !is_among(FOREIGN_WORDS, name) && (self.functions.contains(name) || !is_provided(name))
        };
        self.declared.iter().copied().filter(is_open).collect()
    }

    fn block_at(&self, index: usize) -> Block {
        let mut depth = 0;
        let opening = (0..index).rev().find(|&at| {
            depth += i32::from(self.token(at) == ")") - i32::from(self.token(at) == "(");
            depth == 0
        });
        let name = opening.map_or("", |at| self.token(at.wrapping_sub(1)));
        match self.token(index.wrapping_sub(1)) {
            ")" if name == "]" || self.functions.contains(name) => Block::Function,
            ")" if ["if", "for", "while", "switch"].contains(&name) => Block::Statements,
            "" | ";" | "{" | "}" | "(" | ":" | "else" | "do" => Block::Statements,
            _ => Block::Unknown,
        }
    }

    /// The body on the same lines, with each `return` leading to the label `hb_end`. In a reduction,
    /// one that has a value stays, and gives the element's contribution.
    pub(super) fn translated(&self, is_reduction: bool) -> String {
        let (mut text, mut copied) = (String::new(), 0);
        let mut braces = Vec::new();
        for (index, &(offset, token)) in self.tokens.iter().enumerate() {
            match token {
                "{" => braces.push(self.block_at(index)),
                "}" => drop(braces.pop()),
                _ => {}
            }
            let spelling = match token {
                "return" if braces.contains(&Block::Function) => continue,
                "return" if ["", ";"].contains(&self.token(index + 1)) => "goto hb_end".to_owned(),
                "return" if !is_reduction && !braces.contains(&Block::Unknown) => {
                    "for (int hb_is_done = 0;; hb_is_done = 1) if (hb_is_done) goto hb_end; else"
                        .to_owned()
                }
                _ => self.spelling(token),
            };
            text += &self.text[copied..offset];
            text += &spelling;
            copied = offset + token.len();
        }
        text + &self.text[copied..]
    }
}

fn tokens(text: &str) -> Vec<(usize, &str)> {
    let (mut tokens, mut offset) = (Vec::new(), 0);
    while let Some(first) = text[offset..].chars().next() {
        let rest = &text[offset..];
        let is_in_word = |c: char| c.is_alphanumeric() || c == '_';
        let (len, is_token) = match first {
            _ if rest.starts_with("//") => (rest.find('\n'), false),
            _ if rest.starts_with("/*") => (rest[2..].find("*/").map(|at| at + 4), false),
            '"' | '\'' => {
                let mut is_escaped = false;
                let end = rest[1..].find(|c| {
                    let was_escaped = is_escaped;
                    is_escaped = c == '\\' && !was_escaped;
                    c == first && !was_escaped
                });
                (end.map(|at| at + 2), true)
            }
            _ if is_in_word(first) => (rest.find(|c| !is_in_word(c)), true),
            _ => (Some(first.len_utf8()), !first.is_whitespace()),
        };
        let len = len.unwrap_or(rest.len());
        tokens.extend(is_token.then(|| (offset, &rest[..len])));
        offset += len;
    }
    tokens
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_foreign_word_is_renamed_only_if_it_is_declared() {
        let cases = [
            (
                "f32 new = 1, *this, class[2]; out = new",
                "f32 @new = 1, *@this, @class[2]; out = @new",
            ),
            ("for (int try = 0; try < 3;) try++", "for (int @try = 0; @try < 3;) @try++"),
            ("enum { false, true }; out = true", "enum { @false, @true }; out = @true"),
            ("typedef int bool; bool not = 1", "typedef int @bool; @bool @not = 1"),
            ("goto catch; catch: ; /* catch */", "goto @catch; @catch: ; /* catch */"),
            ("const bool ok = true, no = false", "const bool ok = true, no = false"),
            ("int a = f(1, true); out = (f32)true", "int a = f(1, true); out = (f32)true"),
            ("extern f64 g(f64, f64), h(f32 const a);", "extern f64 g(f64, f64), h(f32 const a);"),
            ("out = static_cast<int>(x) * f32(true)", "out = static_cast<int>(x) * f32(true)"),
            ("#if defined X\nunsigned long n;\n#endif", "#if defined X\nunsigned long n;\n#endif"),
        ];
        for (body, expected) in cases {
            assert_eq!(Body::new(body).translated(false), expected.replace('@', RENAMED));
        }
    }

    #[test]
    fn only_the_bodys_own_returns_are_changed() {
        let translated = |body| Body::new(body).translated(true);
        assert_eq!(translated("if (x) { return; } return x;"), "if (x) { goto hb_end; } return x;");
        for body in ["void f(int n) { if (n) { return; } }", "puts(\"\\\" return;\"); // return;"] {
            assert_eq!(translated(body), body);
        }
    }

    #[test]
    fn no_text_makes_it_panic() {
        let pieces = ["", "\"", "'\\", "/*", "//", ")", "}{", "#", "é", "int ", "return", "\n"];
        for number in 0..pieces.len().pow(3) {
            let piece = |place| pieces[number / pieces.len().pow(place) % pieces.len()];
            let text = [0, 1, 2].map(piece).concat();
            assert_eq!(Body::new(&text).translated(false).lines().count(), text.lines().count());
        }
    }
}
