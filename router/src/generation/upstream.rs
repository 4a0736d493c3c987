//! One choice's call to a coordinator.

use std::sync::Arc;

use flotilla_proto::internal::{GenerateRequest, GenerateUpdate, Sampling};
use futures::{Stream, stream};
use tonic::Streaming;

use super::{Delta, choice::Choice};
use crate::{
    catalog::{Occupancy, Replica},
    error::{ApiError, ApiResult, ErrorKind},
    request::ValidRequest,
};

/// Dropping it cancels the sequence.
pub struct Upstream {
    updates: Streaming<GenerateUpdate>,
    choice: Choice,
    _occupancy: Occupancy,
}

impl Upstream {
    /// Resolves once the replica has queued the sequence. The replica's load rises at once, so that requests which
    /// arrive together see each other.
    pub fn open(
        replica: &Replica,
        request_id: &str,
        request: &Arc<ValidRequest>,
        index: u32,
    ) -> impl Future<Output = ApiResult<Self>> + use<> {
        let prompt = request.prompt_of(index);
        let call = GenerateRequest {
            replica: replica.id.clone(),
            request_id: request_id.to_owned(),
            choice: index % request.n,
            prompt: prompt.tokens.clone(),
            generated: Vec::new(),
            max_tokens: prompt.max_tokens,
            sampling: Some(Sampling { seed: prompt.seed, ..request.sampling.clone() }),
            cache_salt: request.cache_salt.clone().into_bytes(),
            commit: request.model.commit.clone(),
        };
        let (mut coordinator, occupancy) = (replica.coordinator.clone(), replica.load.occupy());
        let choice = Choice::new(request.clone(), index);
        async move {
            let response = coordinator.generate(call).await.map_err(|status| ApiError::from_upstream(&status))?;
            Ok(Self { updates: response.into_inner(), choice, _occupancy: occupancy })
        }
    }

    /// Ends after a finish or an error, and hangs up as it yields that.
    pub fn into_deltas(self) -> impl Stream<Item = ApiResult<Delta>> {
        stream::unfold(Some(Box::new(self)), |upstream| async {
            let mut upstream = upstream?;
            let delta = upstream.next_delta().await;
            let continues = delta.as_ref().is_ok_and(|delta| delta.finish.is_none());
            Some((delta, continues.then_some(upstream)))
        })
    }

    async fn next_delta(&mut self) -> ApiResult<Delta> {
        while let Some(update) = self.updates.message().await.map_err(|status| ApiError::from_upstream(&status))? {
            if let Some(delta) = self.choice.absorb(update) {
                return Ok(delta);
            }
        }
        Err(ErrorKind::Unavailable.because("the replica went away before the answer ended"))
    }
}
