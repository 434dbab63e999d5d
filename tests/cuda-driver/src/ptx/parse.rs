//! PTX text to kernels: directives, variables and operands.

use std::collections::HashMap;

use super::{CONSTANTS, Instruction, Kernel, Module, SPECIAL, Type, decode};
use crate::memory::POISON;

/// The error is the assembler's log.
pub(crate) fn parse(text: &str) -> Result<Module, String> {
    let (mut version, mut target, mut rest) = (None, None, String::new());
    for line in text.lines().map(|line| line.split("//").next().unwrap_or(line)) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [".version", number] => {
                version =
                    number.split_once('.').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
            }
            [".target", name] => {
                target =
                    name.trim_end_matches('a').strip_prefix("sm_").and_then(|n| n.parse().ok());
            }
            [".address_size", "64"] | [".minnctapersm", _] => {}
            _ => rest.extend([line, "\n"]),
        }
    }
    let (version, target) = version.zip(target).ok_or("Missing .version or .target directive")?;

    let (mut outer, mut kernels, mut rest) = (Scope::default(), Vec::new(), rest.trim());
    while !rest.is_empty() {
        let unlinked = rest.trim_start_matches(".visible").trim_start_matches(".weak").trim();
        if let Some(entry) = unlinked.strip_prefix(".entry") {
            let (header, body) = entry.split_once('{').ok_or("an entry has no body")?;
            let mut scope = Scope { symbols: outer.symbols.clone(), ..Scope::default() };
            scope.dynamic.clone_from(&outer.dynamic);
            scope.kernel.constants.clone_from(&outer.kernel.constants);
            scope.kernel.shared_bytes = outer.kernel.shared_bytes;
            scope.header(header).ok_or_else(|| unknown(header))?;
            rest = scope.body(body)?.trim();
            kernels.push(scope.finish()?);
        } else {
            let (statement, after) = rest.split_once(';').ok_or_else(|| unknown(rest))?;
            outer.variable(statement).ok_or_else(|| unknown(statement))?;
            rest = after.trim();
        }
    }
    Ok(Module { version, target, kernels })
}

fn unknown(statement: &str) -> String {
    format!("the simulated driver does not know `{}`", statement.trim())
}

fn literal(text: &str) -> Option<u64> {
    if let Some(positive) = text.strip_prefix('-') {
        return literal(positive).map(u64::wrapping_neg);
    }
    match text.trim_end_matches('U').split_at_checked(2) {
        Some(("0f" | "0F" | "0d" | "0D" | "0x", digits)) => u64::from_str_radix(digits, 16).ok(),
        _ => text.trim_end_matches('U').parse().ok(),
    }
}

/// A declaration such as `.shared .align 4 .b8 name[16]`.
struct Declaration<'a> {
    space: &'a str,
    name: &'a str,
    align: usize,
    element: usize,
    /// `None` for an array of unknown length.
    count: Option<usize>,
}

impl<'a> Declaration<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let words = text.split_whitespace().filter(|word| ![".visible", ".extern"].contains(word));
        let (space, align, data_type, name) = match words.collect::<Vec<_>>()[..] {
            [space, ".align", align, data_type, name] => {
                (space, align.parse().ok(), data_type, name)
            }
            [space, data_type, name] => (space, None, data_type, name),
            _ => return None,
        };
        let element = Type::named(data_type.strip_prefix('.')?)?.bits as usize / 8;
        let (name, count) = match name.split_once('[') {
            None => (name, Some(1)),
            Some((name, "]")) => (name, None),
            Some((name, count)) => (name, Some(count.strip_suffix(']')?.parse().ok()?)),
        };
        Some(Self { space, name, align: align.unwrap_or(element), element, count })
    }

    /// Gives it a place at or after `end`, and moves `end` past it.
    fn place(&self, end: &mut usize) -> Option<usize> {
        let start = end.checked_next_multiple_of(self.align)?;
        *end = start + self.element * self.count?;
        Some(start)
    }
}

#[derive(Default)]
struct Scope {
    kernel: Kernel,
    /// The addresses of variables and the places of labels.
    symbols: HashMap<String, u64>,
    /// The names of dynamic shared memory.
    dynamic: Vec<String>,
    /// Register names, each with the count of `%r<count>` if it has one.
    declared: Vec<(String, Option<u32>)>,
    /// The register that stands for each name or literal that was met.
    registers: HashMap<String, usize>,
}

impl Scope {
    fn header(&mut self, header: &str) -> Option<()> {
        let (name, rest) = header.split_once('(')?;
        let (params, limits) = rest.split_once(')')?;
        self.kernel.name = name.trim().to_owned();
        let mut end = 0;
        for param in params.split(',').filter(|param| !param.trim().is_empty()) {
            let param = Declaration::parse(param).filter(|param| param.space == ".param")?;
            let start = param.place(&mut end)?;
            self.symbols.insert(param.name.to_owned(), start as u64);
            self.kernel.params.push(start..end);
        }
        if !limits.trim().is_empty() {
            let sizes = limits.trim().strip_prefix(".maxntid")?.split(',');
            let sizes = sizes.map(|size| size.trim().parse::<u32>().ok());
            self.kernel.max_threads = Some(sizes.product::<Option<u32>>()?);
        }
        for (index, name) in SPECIAL
            .iter()
            .flat_map(|name| ["x", "y", "z"].map(|axis| format!("{name}.{axis}")))
            .enumerate()
        {
            self.registers.insert(name, index);
        }
        Some(())
    }

    fn variable(&mut self, statement: &str) -> Option<()> {
        let (declaration, values) = statement.split_once('=').unwrap_or((statement, ""));
        let variable = Declaration::parse(declaration)?;
        let address = match variable.space {
            ".shared" if variable.count.is_none() => {
                self.dynamic.push(variable.name.to_owned());
                return Some(());
            }
            ".shared" => variable.place(&mut self.kernel.shared_bytes)? as u64,
            ".local" => variable.place(&mut self.kernel.local_bytes)? as u64,
            ".global" | ".const" => {
                let constants = &mut self.kernel.constants;
                let mut end = constants.len();
                let start = variable.place(&mut end)?;
                constants.resize(start, 0);
                for value in values.split(['{', ',', '}', ' ']).filter(|value| !value.is_empty()) {
                    constants.extend(&literal(value)?.to_le_bytes()[..variable.element]);
                }
                constants.resize(end, 0);
                CONSTANTS + start as u64
            }
            _ => return None,
        };
        self.symbols.insert(variable.name.to_owned(), address);
        Some(())
    }

    /// Reads up to the closing brace, and returns what follows it.
    fn body<'a>(&mut self, mut text: &'a str) -> Result<&'a str, String> {
        let mut depth = 1;
        while depth > 0 {
            text = text.trim_start();
            let end = text.find([';', ':']).unwrap_or(text.len());
            let (statement, after) = text.split_at(end);
            text = if let Some(inner) = text.strip_prefix('{') {
                depth += 1;
                inner
            } else if let Some(outer) = text.strip_prefix('}') {
                depth -= 1;
                outer
            } else if let Some(after) = after.strip_prefix(':') {
                self.symbols.insert(statement.to_owned(), self.kernel.code.len() as u64);
                after
            } else {
                self.statement(statement).ok_or_else(|| unknown(statement))?;
                after.strip_prefix(';').ok_or("an entry does not end")?
            };
        }
        Ok(text)
    }

    fn statement(&mut self, text: &str) -> Option<()> {
        let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        match word {
            ".pragma" => {}
            ".reg" => {
                for name in rest.trim().split_once(char::is_whitespace)?.1.split(',') {
                    let (name, count) = name.trim().split_once('<').unwrap_or((name.trim(), ""));
                    self.declared.push((name.to_owned(), count.trim_end_matches('>').parse().ok()));
                }
            }
            _ if word.starts_with('.') => self.variable(text)?,
            _ if word.starts_with('@') => {
                self.statement(rest.trim())?;
                let predicate = self.register(word.trim_start_matches(['@', '!']));
                self.kernel.code.last_mut()?.guard = Some((predicate, !word.starts_with("@!")));
            }
            _ => self.instruction(word, rest, text)?,
        }
        Some(())
    }

    fn instruction(&mut self, opcode: &str, operands: &str, text: &str) -> Option<()> {
        let (operation, data_type) = decode::decode(opcode)?;
        let operands = operands.trim();
        let end = operands.find(if operands.starts_with('{') { '}' } else { ',' });
        let (first, rest) = operands.split_at(end.unwrap_or(operands.len()));
        let mut offset = 0;
        let mut registers = |operands: &str| -> Option<Vec<usize>> {
            let mut all = Vec::new();
            for name in operands.split([',', '|', '{', '}', '[', ']']).map(str::trim) {
                let (name, added) = name.split_once('+').unwrap_or((name, "0"));
                offset += literal(added)?;
                all.extend((!name.is_empty()).then(|| self.register(name)));
            }
            Some(all)
        };
        let (first, rest, text) = (registers(first)?, registers(rest)?, text.to_owned());
        let guard = None;
        self.kernel.code.push(Instruction {
            guard,
            operation,
            data_type,
            first,
            rest,
            offset,
            text,
        });
        Some(())
    }

    fn register(&mut self, name: &str) -> usize {
        let next = self.registers.len();
        *self.registers.entry(name.to_owned()).or_insert(next)
    }

    /// Gives each register its first value, now that the labels are known.
    fn finish(mut self) -> Result<Kernel, String> {
        if !self.dynamic.is_empty() {
            self.kernel.shared_bytes = self.kernel.shared_bytes.next_multiple_of(16);
        }
        self.kernel.registers = vec![0; self.registers.len()];
        for (name, &index) in
            self.registers.iter().filter(|(_, index)| **index >= 3 * SPECIAL.len())
        {
            let is_declared = self.declared.iter().any(|(stem, count)| match count {
                None => stem == name,
                Some(count) => (name.strip_prefix(stem).and_then(|n| n.parse::<u32>().ok()))
                    .is_some_and(|number| number < *count),
            });
            self.kernel.registers[index] = (literal(name).or(self.symbols.get(name).copied()))
                .or(self.dynamic.contains(name).then_some(self.kernel.shared_bytes as u64))
                .or((name == "WARP_SZ").then_some(32))
                .or((is_declared || name == "_").then_some(u64::from_ne_bytes([POISON; 8])))
                .ok_or_else(|| unknown(name))?;
        }
        Ok(self.kernel)
    }
}
