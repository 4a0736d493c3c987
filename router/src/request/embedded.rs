//! Prompts that are given as embeddings, in place of tokens.

use flotilla_proto::internal::{Media, MediaKind, TokenRange};

use crate::{
    catalog::Model,
    error::{ApiError, ApiResult},
    media::Attached,
    tensor::Tensor,
};

/// Stands for each row wherever a prompt needs token ids.
const FILLER_TOKEN: u32 = 0;

pub struct Embedded {
    pub field: &'static str,
    pub tensor: Tensor,
}

impl Embedded {
    /// The tokens that stand for its rows, and the rows.
    pub(super) fn attach(self, model: &Model, keep_last: Option<usize>) -> ApiResult<(Vec<u32>, Attached)> {
        let (Self { field, mut tensor }, hidden) = (self, model.hidden_size);
        let given = match tensor.shape[..] {
            [rows, width] | [1, rows, width] if rows > 0 && width == hidden => rows,
            _ => {
                let complaint = format!("must have the shape [tokens, {hidden}], but has {:?}", tensor.shape);
                return Err(ApiError::field(field, complaint));
            }
        };
        let rows = given.min(keep_last.unwrap_or(given));
        tensor.data.drain(..tensor.data.len() / given * (given - rows));
        if model.embedded_scale != 1.0
            && let Some(values) = tensor.floats()
        {
            tensor = Tensor::of_floats(tensor.shape, values.into_iter().map(|value| value * model.embedded_scale));
        }
        let (form, content) = tensor.into_features().map_err(|complaint| ApiError::field(field, complaint))?;
        let description = Media {
            kind: MediaKind::PromptEmbeddings.into(),
            form: form.into(),
            rows: rows as u32,
            ranges: vec![TokenRange { start: 0, end: rows as u32 }],
            ..Media::default()
        };
        Ok((vec![FILLER_TOKEN; rows], Attached::held(description, content)))
    }
}
