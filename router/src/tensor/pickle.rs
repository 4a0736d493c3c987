//! Reads the few opcodes of Python's pickle that describe a tensor. Calls are recorded, and never made.

use std::{collections::HashMap, rc::Rc};

use super::archive::number;

/// A tensor's takes about 200. This also bounds how deeply objects nest.
const MAX_PICKLE_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub enum Object {
    Size(usize),
    /// A string, or the dotted name of a class or a function.
    Text(Rc<str>),
    Tuple(Rc<[Object]>),
    Call(Rc<str>, Rc<[Object]>),
    Other,
}

impl Object {
    pub fn size(&self) -> Option<usize> {
        if let Self::Size(size) = self { Some(*size) } else { None }
    }

    pub fn items(&self) -> Option<&[Self]> {
        if let Self::Tuple(items) = self { Some(items) } else { None }
    }

    pub fn arguments_of(&self, function: &str) -> Option<&[Self]> {
        match self {
            Self::Call(called, arguments) if **called == *function => Some(arguments),
            _ => None,
        }
    }
}

struct Machine<'a> {
    code: &'a [u8],
    stack: Vec<Object>,
    marks: Vec<usize>,
    memo: HashMap<usize, Object>,
}

pub fn load(code: &[u8]) -> Option<Object> {
    let code = Some(code).filter(|code| code.len() <= MAX_PICKLE_BYTES)?;
    let mut machine = Machine { code, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
    loop {
        match machine.number(1)? as u8 {
            b'.' => return machine.stack.pop(),
            opcode => machine.run(opcode)?,
        }
    }
}

impl Machine<'_> {
    fn run(&mut self, opcode: u8) -> Option<()> {
        let object = match opcode {
            // PROTO and FRAME.
            0x80 => return self.number(1).map(drop),
            0x95 => return self.number(8).map(drop),
            // BINPERSID, whose tuple describes the storage well enough.
            b'Q' => return Some(()),
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            // BINPUT and MEMOIZE.
            b'q' | 0x94 => {
                let place = if opcode == b'q' { self.number(1)? } else { self.memo.len() };
                self.memo.insert(place, self.stack.last()?.clone());
                return Some(());
            }
            b'h' => self.number(1).and_then(|place| self.memo.get(&place))?.clone(),
            b'K' => Object::Size(self.number(1)?),
            b'M' => Object::Size(self.number(2)?),
            b'J' => Object::Size(self.number(4)?),
            b'X' => self.number(4).and_then(|length| self.text(length)).map(Object::Text)?,
            0x8c => self.number(1).and_then(|length| self.text(length)).map(Object::Text)?,
            b'c' => Object::Text(format!("{}.{}", self.line()?, self.line()?).into()),
            // STACK_GLOBAL.
            0x93 => match &*self.take(2)? {
                [Object::Text(module), Object::Text(name)] if module.len() + name.len() < MAX_PICKLE_BYTES => {
                    Object::Text(format!("{module}.{name}").into())
                }
                _ => return None,
            },
            b')' => Object::Tuple(self.take(0)?),
            // TUPLE1 to TUPLE3.
            0x85..=0x87 => Object::Tuple(self.take(usize::from(opcode - 0x84))?),
            b't' => Object::Tuple(self.marks.pop().and_then(|mark| self.take(self.stack.len().checked_sub(mark)?))?),
            b'R' => match &*self.take(2)? {
                [Object::Text(function), Object::Tuple(arguments)] => Object::Call(function.clone(), arguments.clone()),
                _ => return None,
            },
            // None, True and False.
            b'N' | 0x88 | 0x89 => Object::Other,
            _ => return None,
        };
        self.stack.push(object);
        Some(())
    }

    fn take(&mut self, count: usize) -> Option<Rc<[Object]>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?).into())
    }

    fn number(&mut self, length: usize) -> Option<usize> {
        number(self.code.split_off(..length)?, 0, length)
    }

    fn text(&mut self, length: usize) -> Option<Rc<str>> {
        str::from_utf8(self.code.split_off(..length)?).ok().map(Rc::from)
    }

    fn line(&mut self) -> Option<Rc<str>> {
        let line = self.text(self.code.iter().position(|&byte| byte == b'\n')?);
        self.number(1).and(line)
    }
}
