//! A replica's encoders: workers outside its communicator that hold its vision tower. Each has epochs of its own, so
//! that it comes, goes and fails without disturbing the replica.

mod calls;
mod tenure;

use flotilla_cluster::{Encoder, EncoderRecord};
use flotilla_proto::internal::Heartbeat;
use tokio::{
    sync::{Mutex, watch},
    time::Instant,
};

use crate::metrics::EncoderMetrics;
pub use calls::Deadlines;
use calls::Line;
pub use tenure::supervise;

pub struct Encoders {
    wanted: watch::Sender<Vec<Encoder>>,
    posts: watch::Sender<Vec<Post>>,
    /// Pictures queue here for an encoder. It holds when one last served, or was about to.
    turnstile: Mutex<Instant>,
    /// The service's.
    changes: watch::Sender<()>,
}

struct Post {
    encoder: Encoder,
    record: EncoderRecord,
    heartbeat: Heartbeat,
    /// Present while it serves.
    line: Option<Line>,
}

impl Encoders {
    pub fn new(changes: watch::Sender<()>) -> Self {
        let (wanted, posts) = Default::default();
        Self { wanted, posts, turnstile: Mutex::new(Instant::now()), changes }
    }

    pub fn follow(&self, encoders: &[Encoder]) {
        let is_changed = |old: &mut Vec<_>| std::mem::replace(old, encoders.to_vec()) != encoders;
        self.wanted.send_if_modified(is_changed);
    }

    pub fn records(&self) -> Vec<EncoderRecord> {
        self.posts.borrow().iter().map(|post| post.record.clone()).collect()
    }

    pub fn heartbeats(&self) -> Vec<Heartbeat> {
        self.posts.borrow().iter().map(|post| post.heartbeat).collect()
    }

    fn count(&self, metrics: &EncoderMetrics) {
        metrics.count_serving(self.posts.borrow().iter().filter(|post| post.line.is_some()).count());
    }

    fn change(&self, encoder: &Encoder, change: impl FnOnce(&mut Post)) {
        self.posts.send_modify(|posts| {
            let Some(post) = posts.iter_mut().find(|post| post.encoder == *encoder) else { return };
            let before = post.record.clone();
            change(post);
            if post.record != before {
                self.changes.send_replace(());
            }
        });
    }
}
