//! The router's connection to one coordinator, and what that coordinator says of its replicas.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use flotilla_cluster::rpc;
use flotilla_proto::internal::{ReplicaPulse, WatchRequest, coordinator_client::CoordinatorClient};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};
use tokio_util::{
    sync::{CancellationToken, WaitForCancellationFutureOwned},
    task::AbortOnDropHandle,
};
use tonic::{Status, transport::Channel};

/// Silence is counted in ticks of this process, so that a router which was itself held up blames nobody.
const TICK: Duration = Duration::from_millis(100);
const SILENT_TICKS: u32 = 25;
const REDIAL_DELAY: Duration = Duration::from_millis(100);

/// Dropping it ends the watch and the calls in flight.
pub struct Link {
    news: watch::Receiver<Option<Arc<News>>>,
    _task: AbortOnDropHandle<()>,
}

/// A coordinator's latest pulse.
pub struct News {
    pub instance: u64,
    pub replicas: Vec<ReplicaPulse>,
    pub at: Instant,
    pub connection: Connection,
}

/// It is given up, with all its calls, when the coordinator falls silent.
#[derive(Clone)]
pub struct Connection {
    client: CoordinatorClient<Channel>,
    heard: Arc<AtomicBool>,
    abandoned: CancellationToken,
}

impl Link {
    /// `changed` is told whenever [`Self::news`] changes.
    pub fn open(address: &str, changed: Arc<Notify>) -> Self {
        let (sender, news) = watch::channel(None);
        let publish = move |news: Option<News>| {
            let is_news = news.is_some();
            if sender.send_replace(news.map(Arc::new)).is_some() || is_news {
                changed.notify_one();
            }
        };
        Self { news, _task: AbortOnDropHandle::new(tokio::spawn(maintain(address.to_owned(), publish))) }
    }

    /// `None` while the coordinator cannot be heard.
    pub fn news(&self) -> Option<Arc<News>> {
        self.news.borrow().clone()
    }
}

async fn maintain(address: String, publish: impl Fn(Option<News>)) {
    loop {
        let connection = match rpc::coordinator_client(&address) {
            Ok(client) => Connection { client, heard: Arc::default(), abandoned: CancellationToken::new() },
            Err(error) => return tracing::warn!(address, %error, "not a coordinator's address"),
        };
        // Calls must not outlive the watch that would notice their coordinator's silence.
        let _abandon = connection.abandoned.clone().drop_guard();
        let listen = async {
            loop {
                if let Err(status) = connection.listen(&publish).await {
                    tracing::debug!(address, cause = status.message(), "cannot watch a coordinator");
                    rpc::warn_if_refused(&address, &status);
                }
                publish(None);
                sleep(REDIAL_DELAY).await;
            }
        };
        tokio::select! {
            biased;
            () = listen => {}
            () = connection.silence() => publish(None),
        }
    }
}

impl Connection {
    pub fn client(&self) -> CoordinatorClient<Channel> {
        self.client.clone()
    }

    /// Any message is a sign of life, since a pulse may be queued behind many others.
    pub fn note_message(&self) {
        if !self.heard.load(Relaxed) {
            self.heard.store(true, Relaxed);
        }
    }

    pub fn abandoned(&self) -> WaitForCancellationFutureOwned {
        // A child has a lock of its own, which is taken at every poll.
        self.abandoned.child_token().cancelled_owned()
    }

    async fn listen(&self, publish: impl Fn(Option<News>)) -> Result<(), Status> {
        let mut pulses = self.client().watch(WatchRequest {}).await?.into_inner();
        while let Some(pulse) = pulses.message().await? {
            self.note_message();
            publish(Some(News {
                instance: pulse.instance,
                replicas: pulse.replicas,
                at: Instant::now(),
                connection: self.clone(),
            }));
        }
        Ok(())
    }

    async fn silence(&self) {
        let mut ticks = 0;
        while ticks < SILENT_TICKS {
            sleep(TICK).await;
            ticks = if self.heard.swap(false, Relaxed) { 0 } else { ticks + 1 };
        }
    }
}
