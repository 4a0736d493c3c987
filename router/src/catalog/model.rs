//! What the router needs of a checkpoint.

use std::{
    error::Error,
    sync::{Arc, OnceLock},
};

use flotilla_models::{Checkpoint, Pooler, SamplingDefaults};
use llguidance::ParserFactory;

use crate::{
    error::{ApiError, ApiResult, ErrorKind},
    grammar,
    media::Sight,
    reading::Dialect,
    text::{ChatTemplate, Tokenizer, TurnOpening},
};

pub struct Model {
    pub commit: String,
    /// The rows of the embedding, which may be more than the tokenizer has tokens.
    pub vocabulary: usize,
    pub context_length: u32,
    pub eos_tokens: Vec<u32>,
    pub defaults: SamplingDefaults,
    pub tokenizer: Option<Tokenizer>,
    /// Or why there is none.
    pub template: Result<ChatTemplate, String>,
    pub dialect: Dialect,
    pub turn_opening: TurnOpening,
    /// Or what completes "this model ...", to say why it takes no pictures.
    pub sight: Result<Sight, String>,
    pub hidden_size: usize,
    /// Multiplies a prompt that is given as embeddings.
    pub embedded_scale: f32,
    /// Without one it cannot generate.
    pub has_head: bool,
    /// Or why it gives no embeddings.
    pub pooler: Result<Pooler, String>,
    /// Made for its first grammar.
    grammars: OnceLock<Result<Arc<ParserFactory>, String>>,
}

impl Model {
    pub fn read(name: &str, checkpoint: &Checkpoint) -> Result<Self, Box<dyn Error>> {
        let architecture = checkpoint.architecture()?;
        let (vocabulary, config) = (architecture.vocabulary, checkpoint.tokenizer_config()?);
        let (tokenizer, eos_tokens) = read_tokens(checkpoint)?;
        let template = ChatTemplate::new(&config);
        match (&tokenizer, &template) {
            (None, _) => tracing::warn!(model = name, "no tokenizer.json: only prompts of token ids are served"),
            (_, Err(cause)) => tracing::warn!(model = name, "chat requests will be refused: {cause}"),
            _ => {}
        }
        let turn_opening = template.as_ref().ok().zip(tokenizer.as_ref());
        let turn_opening = turn_opening.and_then(|(template, tokenizer)| TurnOpening::of(template, tokenizer));
        let sight = match (&architecture.vision, &tokenizer) {
            (None, _) => Err("takes only text".to_owned()),
            (_, None) => Err("has no tokenizer.json".to_owned()),
            (Some(vision), Some(tokenizer)) => Sight::read(vision, checkpoint, tokenizer).map_err(|cause| {
                tracing::warn!(model = name, "pictures will be refused: {cause}");
                format!("has a faulty checkpoint: {cause}")
            }),
        };
        Ok(Self {
            turn_opening: turn_opening.unwrap_or_default(),
            sight,
            commit: checkpoint.commit().to_owned(),
            vocabulary,
            context_length: u32::try_from(architecture.context_length).unwrap_or(u32::MAX),
            eos_tokens,
            defaults: checkpoint.sampling_defaults()?,
            tokenizer,
            dialect: Dialect::observe(architecture.family, |text| template.as_ref().is_ok_and(|it| it.mentions(text))),
            template,
            hidden_size: architecture.hidden_size,
            // `transformers` scales Granite's `inputs_embeds`, and takes every other family's as they are.
            embedded_scale: if architecture.family.starts_with("granite") { architecture.embedding_scale } else { 1.0 },
            has_head: !architecture.head.is_missing,
            pooler: checkpoint.pooler().map_err(|error| error.to_string()),
            grammars: OnceLock::new(),
        })
    }

    /// `field` is the part of the request that needs text.
    pub fn tokenizer_for(&self, field: &str) -> ApiResult<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(|| {
            let cure = "send a completion request with token ids as its prompt";
            ApiError::field(field, format!("needs a tokenizer, and this checkpoint has no tokenizer.json: {cure}"))
        })
    }

    /// What compiles grammars for its tokens. The first call takes a while.
    pub fn grammars(&self) -> ApiResult<&Arc<ParserFactory>> {
        let tokenizer = self.tokenizer_for("grammar")?;
        let factory = self.grammars.get_or_init(|| grammar::factory(tokenizer, &self.eos_tokens));
        factory.as_ref().map_err(|cause| ErrorKind::Internal.because(format!("its tokens suit no grammar: {cause}")))
    }

    /// Empty if the id has no token.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.tokenizer.as_ref().map_or(&[], |tokenizer| tokenizer.bytes(id))
    }

    /// The number of ids that may be sampled.
    pub fn sampled_vocabulary(&self) -> u32 {
        self.tokenizer.as_ref().map_or(self.vocabulary, Tokenizer::size) as u32
    }

    /// Mllama's picture token can be in a prompt, and nowhere else.
    pub fn is_picture_beyond_head(&self, id: u32) -> bool {
        id as usize >= self.vocabulary && self.sight.as_ref().is_ok_and(|sight| sight.markup.is_special(id))
    }

    pub fn check_token(&self, field: &str, id: i64) -> ApiResult<u32> {
        u32::try_from(id).ok().filter(|&id| (id as usize) < self.vocabulary).ok_or_else(|| {
            let last = self.vocabulary.saturating_sub(1);
            ApiError::field(field, format!("has the token id {id}, outside this model's vocabulary of 0 to {last}"))
        })
    }

    pub fn check_tokens(&self, field: &str, ids: &[i64]) -> ApiResult<Vec<u32>> {
        ids.iter().map(|&id| self.check_token(field, id)).collect()
    }
}

/// A checkpoint's tokenizer, if it has one, and its end tokens.
pub fn read_tokens(checkpoint: &Checkpoint) -> Result<(Option<Tokenizer>, Vec<u32>), Box<dyn Error>> {
    let (vocabulary, config) = (checkpoint.architecture()?.vocabulary, checkpoint.tokenizer_config()?);
    let tokenizer = checkpoint.tokenizer_file()?.map(|file| {
        Tokenizer::read(&file.content, &config, vocabulary).map_err(|error| {
            format!("{} is not a valid tokenizer: {error}. Download or save it again", file.path.display())
        })
    });
    let tokenizer = tokenizer.transpose()?;
    let mut eos_tokens = checkpoint.eos_token_ids(|token| tokenizer.as_ref()?.id(token))?;
    eos_tokens.retain(|&id| (id as usize) < vocabulary);
    Ok((tokenizer, eos_tokens))
}
