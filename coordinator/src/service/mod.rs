//! The gRPC service that routers call.

mod limits;
mod mailbox;
mod session;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use flotilla_proto::internal::{GenerateRequest, coordinator_server};
use tonic::{Request, Response, Status};

use crate::lock;
pub use limits::Limits;
pub use session::{Event, Port, Session};

/// The latest session of each replica, by the replica's id. One that has ended refuses requests with the cause.
#[derive(Clone, Default)]
pub struct Service(Arc<Mutex<HashMap<String, Arc<Session>>>>);

impl Service {
    pub fn route(&self, replica: &str, session: Arc<Session>) {
        lock(&self.0).insert(replica.to_owned(), session);
    }
}

#[tonic::async_trait]
impl coordinator_server::Coordinator for Service {
    type GenerateStream = session::Updates;

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
        let request = request.into_inner();
        let session = lock(&self.0).get(&request.replica).cloned();
        let session =
            session.ok_or_else(|| Status::unavailable(format!("replica {:?} is not serving", request.replica)))?;
        session.submit(request).map(Response::new)
    }
}
