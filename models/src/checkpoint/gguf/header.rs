//! Reads what precedes the tensors in a GGUF file: its settings, and where each tensor lies.

use std::io::{self, Read};

use serde_json::{Map, Value};

use crate::json::{LFS_CURE, LFS_POINTER_START};

const MAGIC: &[u8; 4] = b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;
const MOST_AXES: u32 = 4;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub struct Header {
    pub settings: Map<String, Value>,
    pub tensors: Vec<Entry>,
    /// Its own bytes, without the padding that follows.
    pub length: u64,
    /// Where the offsets of tensors count from.
    pub data_start: u64,
    /// Each tensor is padded to a multiple of this.
    pub alignment: u64,
}

pub struct Entry {
    pub name: String,
    /// The outermost axis first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub kind: u32,
    pub offset: u64,
}

/// A vocabulary is nearly all of a header, and few readers need it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lists {
    Kept,
    Skipped,
}

fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}

fn damaged(what: impl std::fmt::Display) -> io::Error {
    invalid(format!("is damaged: it has {what}; delete it and download it again"))
}

impl Header {
    /// Fails with `UnexpectedEof` if the source ends first, and with `InvalidData` and a cure if it is no header.
    pub fn read(source: impl Read, lists: Lists) -> io::Result<Self> {
        let mut reader = Reader { source, position: 0, lists };
        match &reader.bytes::<4>()? {
            MAGIC => {}
            start if LFS_POINTER_START.as_bytes().starts_with(start) => return Err(invalid(LFS_CURE)),
            _ => return Err(invalid("is not a GGUF file; delete it and download it again")),
        }
        match reader.u32()? {
            2 | 3 => {}
            version => return Err(invalid(format!("is GGUF version {version}; use a little-endian version 2 or 3"))),
        }
        let (tensors, settings) = (reader.u64()?, reader.u64()?);
        let settings: Map<_, _> = (0..settings).map(|_| reader.setting()).collect::<io::Result<_>>()?;
        let tensors = (0..tensors).map(|_| reader.entry()).collect::<io::Result<_>>()?;
        let alignment = settings.get("general.alignment").and_then(Value::as_u64).unwrap_or(DEFAULT_ALIGNMENT);
        let data_start = reader.position.checked_next_multiple_of(alignment);
        let data_start = data_start.ok_or_else(|| damaged(format!("an alignment of {alignment}")))?;
        Ok(Self { settings, tensors, length: reader.position, data_start, alignment })
    }
}

/// No count in the file is trusted with an allocation: each ends where the file does.
struct Reader<R> {
    source: R,
    position: u64,
    lists: Lists,
}

impl<R: Read> Reader<R> {
    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes)?;
        self.position += N as u64;
        Ok(bytes)
    }

    fn u32(&mut self) -> io::Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> io::Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> io::Result<String> {
        let length = self.u64()?;
        if length > 1 << 26 {
            return Err(damaged(format!("a string of {length} bytes")));
        }
        let mut bytes = vec![0; length as usize];
        self.source.read_exact(&mut bytes)?;
        self.position += length;
        Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    fn setting(&mut self) -> io::Result<(String, Value)> {
        let (key, kind) = (self.text()?, self.u32()?);
        if kind != ARRAY {
            return Ok((key, self.scalar(kind)?));
        }
        let (kind, count, mut items) = (self.u32()?, self.u64()?, Vec::new());
        let is_kept = self.lists == Lists::Kept || !key.starts_with("tokenizer.");
        if count > 1 << 24 {
            return Err(damaged(format!("a list of {count} items")));
        }
        for _ in 0..count {
            items.extend(Some(self.scalar(kind)?).filter(|_| is_kept));
        }
        Ok((key, items.into()))
    }

    fn scalar(&mut self, kind: u32) -> io::Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).into(),
            7 => (self.bytes()? != [0]).into(),
            STRING => self.text()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(damaged(format!("a setting of type {kind}"))),
        })
    }

    fn entry(&mut self) -> io::Result<Entry> {
        let (name, axes) = (self.text()?, self.u32()?);
        if !(1..=MOST_AXES).contains(&axes) {
            return Err(damaged(format!("a tensor with {axes} axes")));
        }
        let mut shape = (0..axes).map(|_| Ok(self.u64()? as usize)).collect::<io::Result<Vec<_>>>()?;
        shape.reverse();
        let values = shape.iter().try_fold(1_usize, |values, &size| values.checked_mul(size));
        if values.is_none_or(|values| !(1..1 << 48).contains(&values)) {
            return Err(damaged(format!("a tensor of shape {shape:?}")));
        }
        Ok(Entry { name, shape, kind: self.u32()?, offset: self.u64()? })
    }
}
