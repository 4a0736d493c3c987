//! What the router needs of a checkpoint.

use std::error::Error;

use flotilla_models::{Checkpoint, SamplingDefaults};

use crate::{
    error::{ApiError, ApiResult},
    text::{ChatTemplate, Tokenizer},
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
}

impl Model {
    pub fn read(name: &str, checkpoint: &Checkpoint) -> Result<Self, Box<dyn Error>> {
        let architecture = checkpoint.architecture()?;
        let (vocabulary, config) = (architecture.vocabulary, checkpoint.tokenizer_config()?);
        let tokenizer = checkpoint.tokenizer_file()?.map(|file| {
            Tokenizer::read(&file.content, &config, vocabulary).map_err(|error| {
                format!("{} is not a valid tokenizer: {error}. Download or save it again", file.path.display())
            })
        });
        let tokenizer = tokenizer.transpose()?;
        let mut eos_tokens = checkpoint.eos_token_ids(|token| tokenizer.as_ref()?.id(token))?;
        eos_tokens.retain(|&id| (id as usize) < vocabulary);
        let template = ChatTemplate::new(&config);
        match (&tokenizer, &template) {
            (None, _) => tracing::warn!(model = name, "no tokenizer.json: only prompts of token ids are served"),
            (_, Err(cause)) => tracing::warn!(model = name, "chat requests will be refused: {cause}"),
            _ => {}
        }
        Ok(Self {
            commit: checkpoint.commit().to_owned(),
            vocabulary,
            context_length: u32::try_from(architecture.context_length).unwrap_or(u32::MAX),
            eos_tokens,
            defaults: checkpoint.sampling_defaults()?,
            tokenizer,
            template,
        })
    }

    /// `field` is the part of the request that needs text.
    pub fn tokenizer_for(&self, field: &str) -> ApiResult<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(|| {
            let cure = "send a completion request with token ids as its prompt";
            ApiError::field(field, format!("needs a tokenizer, and this checkpoint has no tokenizer.json: {cure}"))
        })
    }

    /// Empty if the id has no token.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.tokenizer.as_ref().map_or(&[], |tokenizer| tokenizer.bytes(id))
    }

    /// The number of ids that may be sampled.
    pub fn sampled_vocabulary(&self) -> u32 {
        self.tokenizer.as_ref().map_or(self.vocabulary, Tokenizer::size) as u32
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
