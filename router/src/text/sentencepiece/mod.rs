//! Encodes with a SentencePiece `tokenizer.model`, as that library does between a checkpoint's added tokens.

mod file;
mod rules;
mod segment;

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;

use flotilla_models::TokenizerConfig;
use prost::Message;
use serde_json::{Map, json};
use tokenizers::{AddedToken, AddedVocabulary, NormalizerWrapper, OffsetReferential, OffsetType, Result};

use self::file::{Algorithm, ModelFile, Normalising, PieceKind};
use self::rules::Rules;
use self::segment::Scores;
use super::vocabulary::special_token_json;

const SPACE: &str = "▁";
const NO_NORMALIZER: Option<&NormalizerWrapper> = None;

pub struct SentencePiece {
    algorithm: Algorithm,
    scores: Scores,
    /// Of the pieces that a text can be cut into.
    ids: HashMap<String, u32>,
    user_defined: AddedVocabulary,
    unknown: u32,
    /// Each byte's id, in a model that falls back on bytes.
    bytes: Option<Vec<u32>>,
    rules: Rules,
    settings: Normalising,
    /// Whether the text after an added token gets a leading space too.
    prefixes_every_part: bool,
}

impl SentencePiece {
    /// Also returns a tokenizer that spells and decodes the same ids, and finds the added tokens.
    pub fn read(bytes: &[u8], config: &TokenizerConfig) -> Result<(Self, tokenizers::Tokenizer)> {
        let file = ModelFile::decode(bytes).map_err(|error| format!("it is not a SentencePiece model ({error})"))?;
        let algorithm = file.training.algorithm();
        if !matches!(algorithm, Algorithm::Unigram | Algorithm::Bpe) || file.training.space_as_suffix {
            return Err("only unigram and BPE models that put spaces before words are supported".into());
        }
        let of_kind = |kind| file.pieces.iter().zip(0_u32..).filter(move |(piece, _)| piece.kind() == kind);
        let unknown = of_kind(PieceKind::Unknown).next().ok_or("it has no piece for unknown text")?.1;
        let byte = |byte: u8| {
            let text = format!("<0x{byte:02X}>");
            let id = of_kind(PieceKind::Byte).find(|(piece, _)| piece.text == text).map(|(_, id)| id);
            id.ok_or_else(|| format!("it falls back on bytes, but has no piece {text}").into())
        };
        let bytes = file.training.byte_fallback.then(|| (0..=u8::MAX).map(byte).collect::<Result<_>>()).transpose()?;

        let speller = speller(&file, config)?;
        let mut user_defined = AddedVocabulary::new();
        let whole =
            of_kind(PieceKind::UserDefined).map(|(piece, _)| AddedToken::from(&piece.text, false).normalized(false));
        user_defined.add_tokens(whole, speller.get_model(), NO_NORMALIZER)?;
        let ordinary = of_kind(PieceKind::Normal).chain(of_kind(PieceKind::UserDefined));
        let encoder = Self {
            algorithm,
            scores: Scores::new(
                of_kind(PieceKind::Normal).map(|(piece, _)| (piece.text.clone(), piece.score)).collect(),
            ),
            ids: ordinary.map(|(piece, id)| (piece.text.clone(), id)).collect(),
            user_defined,
            unknown,
            bytes,
            rules: Rules::read(&file.normalising.rules).ok_or("its normalisation rules are damaged")?,
            settings: file.normalising,
            prefixes_every_part: config.legacy.unwrap_or(true),
        };
        Ok((encoder, speller))
    }

    pub fn encode(&self, added: &AddedVocabulary, text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        for (index, (part, token)) in split(added, text).into_iter().enumerate() {
            match token {
                Some(id) => ids.push(id),
                None => self.encode_part(&self.normalise(&part, index == 0 || self.prefixes_every_part), &mut ids),
            }
        }
        ids
    }

    fn normalise(&self, text: &str, may_prefix: bool) -> String {
        let mut normal = String::with_capacity(text.len());
        for (part, token) in split(&self.user_defined, text) {
            match token {
                Some(_) => normal.push_str(&part),
                None => self.rules.apply(&part, &mut normal),
            }
        }
        let squeezes = self.settings.squeezes_spaces();
        if squeezes {
            normal = normal.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
        }
        if may_prefix && self.settings.adds_prefix() {
            normal.insert(0, ' ');
        }
        let space = if self.settings.escapes_spaces() { SPACE } else { " " };
        let escaped = normal.replace(' ', space);
        if squeezes { escaped.trim_end_matches(space).to_owned() } else { escaped }
    }

    fn encode_part(&self, text: &str, ids: &mut Vec<u32>) {
        let start = ids.len();
        for (part, token) in split(&self.user_defined, text) {
            let pieces = match (token, self.algorithm) {
                (Some(_), _) => vec![part.as_str()],
                (None, Algorithm::Bpe) => self.scores.by_joining(&part),
                (None, _) => self.scores.by_likelihood(&part),
            };
            for piece in pieces {
                match (self.ids.get(piece), &self.bytes) {
                    (Some(&id), _) => ids.push(id),
                    (None, Some(bytes)) => ids.extend(piece.bytes().map(|byte| bytes[usize::from(byte)])),
                    // A run of unknown characters is one token.
                    (None, None) if ids[start..].last() == Some(&self.unknown) => {}
                    (None, None) => ids.push(self.unknown),
                }
            }
        }
    }
}

/// The parts of a text that are not empty, with the id of each that is one of these tokens.
fn split(tokens: &AddedVocabulary, text: &str) -> Vec<(String, Option<u32>)> {
    let parts = tokens.extract_and_normalize(NO_NORMALIZER, text);
    let parts = parts.get_splits(OffsetReferential::Normalized, OffsetType::None);
    let parts = parts.into_iter().filter(|(part, ..)| !part.is_empty());
    parts.map(|(part, _, token)| (part.to_owned(), token.iter().flatten().next().map(|token| token.id))).collect()
}

fn speller(file: &ModelFile, config: &TokenizerConfig) -> Result<tokenizers::Tokenizer> {
    let mut texts: BTreeMap<u32, &str> = (0..).zip(file.pieces.iter().map(|piece| piece.text.as_str())).collect();
    texts.extend(config.added_tokens.iter().map(|token| (token.id, token.content.as_str())));
    let is_configured = |id: usize| config.added_tokens.iter().any(|token| token.id as usize == id);
    let controls = file
        .pieces
        .iter()
        .enumerate()
        .filter(|(_, piece)| matches!(piece.kind(), PieceKind::Control | PieceKind::Unknown));
    let controls =
        controls.filter(|&(id, _)| !is_configured(id)).map(|(id, piece)| special_token_json(id, &piece.text));
    let vocabulary: Map<_, _> = texts.into_iter().map(|(id, text)| (text.to_owned(), id.into())).collect();
    let json = json!({
        "version": "1.0",
        "added_tokens": controls.collect::<Vec<_>>(),
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": u8::from(file.normalising.adds_prefix()), "stop": 0},
        ]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    });
    tokenizers::Tokenizer::from_str(&json.to_string())
}
