//! The parts of SentencePiece's protocol buffer that encoding needs.

use prost::{Enumeration, Message};

#[derive(Message)]
pub struct ModelFile {
    /// A piece's id is its place in this list.
    #[prost(message, repeated, tag = "1")]
    pub pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    pub training: Training,
    #[prost(message, required, tag = "3")]
    pub normalising: Normalising,
}

#[derive(Message)]
pub struct Piece {
    #[prost(string, tag = "1")]
    pub text: String,
    #[prost(float, tag = "2")]
    pub score: f32,
    #[prost(enumeration = "PieceKind", optional, tag = "3")]
    pub kind: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum PieceKind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    /// Is never split or joined to its neighbours.
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Message)]
pub struct Training {
    #[prost(enumeration = "Algorithm", optional, tag = "3")]
    pub algorithm: Option<i32>,
    #[prost(bool, tag = "24")]
    pub space_as_suffix: bool,
    #[prost(bool, tag = "35")]
    pub byte_fallback: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum Algorithm {
    Unigram = 1,
    Bpe = 2,
    Word = 3,
    Character = 4,
}

#[derive(Message)]
pub struct Normalising {
    #[prost(bytes = "vec", tag = "2")]
    pub rules: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    pub adds_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    pub squeezes_spaces: Option<bool>,
    #[prost(bool, optional, tag = "5", default = "true")]
    pub escapes_spaces: Option<bool>,
}
