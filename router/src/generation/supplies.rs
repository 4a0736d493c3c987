//! Sends a replica the pictures and embeddings that it asks for.

use std::{future::pending, sync::Arc};

use flotilla_proto::internal::{SupplyRequest, Want};
use futures::future::select_all;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::{
    error::{ApiError, ErrorKind},
    pool::Seat,
    request::ValidRequest,
};

/// Those under way for one call. Dropping it stops them.
#[derive(Default)]
pub struct Supplies(Vec<AbortOnDropHandle<Result<(), Failure>>>);

pub enum Failure {
    Content(ApiError),
    Delivery(Status),
}

impl Supplies {
    pub fn start(&mut self, Want { media, ticket }: Want, request: &Arc<ValidRequest>, choice: u32, seat: &Seat) {
        let (request, replica, mut client) =
            (request.clone(), seat.replica.id.clone(), seat.replica.connection.client());
        let patience_millis = seat.patience().as_millis() as u64;
        self.0.push(AbortOnDropHandle::new(tokio::spawn(async move {
            let unknown =
                || Failure::Content(ErrorKind::Internal.because("a replica wants media that the prompt lacks"));
            let attached = request.prompt_of(choice).media.get(media as usize).ok_or_else(unknown)?;
            let data = attached.content().await.map_err(Failure::Content)?;
            client
                .supply(SupplyRequest { replica, ticket, data, patience_millis })
                .await
                .map(drop)
                .map_err(Failure::Delivery)
        })));
    }

    /// Resolves only if one fails. Nothing is lost if the future is dropped.
    pub async fn failure(&mut self) -> Failure {
        while !self.0.is_empty() {
            let (outcome, index, _) = select_all(&mut self.0).await;
            drop(self.0.swap_remove(index));
            match outcome {
                Ok(Ok(())) => {}
                Ok(Err(failure)) => return failure,
                Err(error) => {
                    return Failure::Content(ErrorKind::Internal.because(format!("sending media failed: {error}")));
                }
            }
        }
        pending().await
    }
}
