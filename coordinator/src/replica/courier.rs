//! Takes content to the ranks that need it, beside the step stream, and through an encoder where the replica has them.

use std::{sync::Arc, time::Duration};

use flotilla_cluster::{FailureKind, rpc};
use flotilla_proto::internal::{
    Content, Epoch, Forget, Form, MediaKind, StashRequest, SupplyRequest, command, worker_client::WorkerClient,
};
use futures::future::try_join_all;
use tokio::{runtime::Handle, task::JoinSet};
use tonic::{Status, transport::Channel};

use super::{
    breakdown::{Breakdown, Rank},
    links::{Links, describe},
};
use crate::{
    encoders::Deadlines,
    media::Errand,
    scheduler::Groups,
    service::{Port, Station},
};

/// How a delivery went wrong.
pub enum Mishap {
    /// Only for the sequences that wait for it.
    Refused(Status),
    Broken(Breakdown),
}

pub type Delivery = (u64, Result<(), Mishap>);

/// Dropping it abandons its deliveries.
pub struct Courier {
    epoch: Epoch,
    station: Arc<Station>,
    /// For each rank.
    keeps_features: Vec<bool>,
    clients: Vec<WorkerClient<Channel>>,
    encode_deadline: Duration,
    /// Not the replica's own, where copying megabytes would delay steps.
    runtime: Handle,
    deliveries: JoinSet<Delivery>,
}

impl Courier {
    pub fn new(
        epoch: Epoch,
        station: Arc<Station>,
        keeps_features: Vec<bool>,
        encode_deadline: Duration,
        runtime: Handle,
    ) -> Self {
        let _connections_run_there = runtime.enter();
        // The links have checked these addresses.
        let clients = station.assignment.workers.iter().flat_map(|it| rpc::worker_client(&it.address)).collect();
        let (runtime, deliveries) = (runtime.clone(), JoinSet::new());
        Self { epoch, station, keeps_features, clients, encode_deadline, runtime, deliveries }
    }

    pub fn carry(
        &mut self,
        SupplyRequest { ticket: id, data, patience_millis, .. }: SupplyRequest,
        scheduler: &mut Groups,
    ) {
        let Some(media) = scheduler.library.supplied(id) else { return };
        let assignment = &self.station.assignment;
        let is_encoded_first = media.form() == Form::Pixels && assignment.model.options.encoders > 0;
        let is_for_first_stage =
            media.kind() == MediaKind::PromptEmbeddings || media.form() == Form::Pixels && !is_encoded_first;
        let width = assignment.split().width();
        let needs_it =
            |&(rank, _): &(usize, _)| if is_for_first_stage { rank < width } else { self.keeps_features[rank] };
        let ranks: Vec<_> = self.clients.iter().cloned().enumerate().filter(needs_it).collect();
        let (epoch, station) = (Some(self.epoch), self.station.clone());
        let call = self.encode_deadline * (1 + media.rows / assignment.max_step_tokens);
        let deadlines = Deadlines { call, absence: Duration::from_millis(patience_millis) };
        let delivery = async move {
            if data.len() as u64 != media.content_bytes {
                let problem = format!("{} bytes came for media of {}", data.len(), media.content_bytes);
                return Err(Mishap::Refused(Status::invalid_argument(problem)));
            }
            let mut content = Content { form: media.form, data };
            if is_encoded_first {
                content = station.encoders.encode(media, content, deadlines).await.map_err(Mishap::Refused)?;
            }
            let request = StashRequest { epoch, id, content: Some(content) };
            try_join_all(ranks.into_iter().map(|(rank, client)| stash(Rank(rank), client, request.clone()))).await?;
            Ok(())
        };
        self.deliveries.spawn_on(async move { (id, delivery.await) }, &self.runtime);
    }

    /// `None` while nothing is on its way.
    pub async fn next(&mut self) -> Option<Delivery> {
        self.deliveries.join_next().await?.ok()
    }
}

async fn stash(rank: Rank, mut client: WorkerClient<Channel>, request: StashRequest) -> Result<(), Mishap> {
    let broken = |status| Mishap::Broken(Breakdown::new(FailureKind::Lost, rank, describe(&status)));
    client.stash(request).await.map(drop).map_err(broken)
}

pub fn conclude((id, outcome): Delivery, scheduler: &mut Groups, port: &Port) -> Result<(), Breakdown> {
    match outcome {
        Ok(()) => scheduler.library.delivered(id),
        Err(Mishap::Broken(breakdown)) => return Err(breakdown),
        Err(Mishap::Refused(status)) => {
            for sequence in scheduler.library.lost(id) {
                scheduler.cancel(sequence);
                port.refuse(sequence, status.clone());
            }
        }
    }
    Ok(())
}

/// Call it after the steps that have been planned are sent.
pub fn run_errands(scheduler: &mut Groups, links: &Links, port: &Port) {
    let mut ids = Vec::new();
    for errand in scheduler.library.take_errands() {
        match errand {
            Errand::Ask(sequence, want) => port.ask(sequence, want),
            Errand::Forget(id) => ids.push(id),
        }
    }
    if !ids.is_empty() {
        links.broadcast(command::Kind::Forget(Forget { ids }));
    }
}
