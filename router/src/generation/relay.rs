//! Carries deltas from the coordinator to a client without ever making the coordinator wait.

use std::{collections::BTreeMap, time::Duration};

use futures::{Stream, StreamExt};
use tokio::{
    sync::mpsc::{self, error::TrySendError},
    time::{Instant, sleep},
};

use super::Delta;
use crate::error::{ApiResult, ErrorKind};

/// How far a reader may fall behind before its deltas are merged.
pub const QUEUED_DELTAS: usize = 256;

/// While the reader is behind, each choice's deltas merge into one, so a slow reader costs no more memory than an
/// unstreamed answer. Returns when all is delivered, the reader has left, or it has taken nothing for `patience`.
pub async fn relay(
    mut deltas: impl Stream<Item = ApiResult<Delta>> + Unpin,
    reader: &mpsc::Sender<Delta>,
    patience: Duration,
) -> ApiResult<()> {
    let mut backlog = BTreeMap::<u32, Delta>::new();
    let mut behind_since = Instant::now();
    let (mut is_generating, mut next_choice) = (true, 0);
    while is_generating || !backlog.is_empty() {
        tokio::select! {
            biased;
            permit = reader.reserve(), if !backlog.is_empty() => {
                let Ok(permit) = permit else { break };
                // Choices take turns, or a slow reader would hear only the first.
                let index = backlog.range(next_choice..).chain(&backlog).next().map(|(&index, _)| index);
                if let Some(delta) = index.and_then(|index| backlog.remove(&index)) {
                    next_choice = delta.index + 1;
                    permit.send(delta);
                }
                behind_since = Instant::now();
            }
            () = async { sleep(patience.saturating_sub(behind_since.elapsed())).await }, if !backlog.is_empty() => {
                let message = format!("the client read nothing for {patience:?} (--stalled-reader-timeout)");
                return Err(ErrorKind::Stalled.because(message));
            }
            delta = deltas.next(), if is_generating => match delta.transpose()? {
                None => is_generating = false,
                Some(delta) if backlog.is_empty() => match reader.try_send(delta) {
                    Ok(()) => {}
                    Err(TrySendError::Closed(_)) => break,
                    Err(TrySendError::Full(delta)) => {
                        backlog.insert(delta.index, delta);
                        behind_since = Instant::now();
                    }
                },
                Some(delta) => {
                    let index = delta.index;
                    backlog.entry(index).or_insert_with(|| Delta { index, ..Delta::default() }).append(delta);
                }
            },
            () = reader.closed() => break,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use futures::stream;

    use super::*;

    fn tokens(count: u32) -> impl Stream<Item = ApiResult<Delta>> + Unpin {
        stream::iter((0..count).map(|id| Ok(Delta { index: id % 2, tokens: vec![id], ..Delta::default() })))
    }

    #[tokio::test]
    async fn a_slow_reader_gets_every_token_in_order_in_fewer_deltas() {
        let (sender, mut receiver) = mpsc::channel(4);
        tokio::spawn(async move { relay(tokens(1000), &sender, Duration::from_secs(60)).await });
        let (mut choices, mut deltas) = ([Vec::new(), Vec::new()], 0);
        while let Some(delta) = receiver.recv().await {
            choices[delta.index as usize].extend(delta.tokens);
            deltas += 1;
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        assert_eq!(choices, [0, 1].map(|first| (first..1000).step_by(2).collect::<Vec<_>>()));
        assert!(deltas < 100, "{deltas} deltas");
    }

    #[tokio::test]
    async fn a_stalled_reader_is_dropped() {
        let (sender, receiver) = mpsc::channel(4);
        let outcome = relay(tokens(1000).chain(stream::pending()), &sender, Duration::from_millis(20)).await;
        assert_eq!(outcome.unwrap_err().kind, ErrorKind::Stalled);
        assert_eq!(receiver.len(), 4);
    }

    #[tokio::test]
    async fn a_reader_that_leaves_ends_a_silent_generation() {
        let (sender, _) = mpsc::channel(4);
        let relayed = relay(stream::pending(), &sender, Duration::MAX);
        assert!(tokio::time::timeout(Duration::from_secs(5), relayed).await.unwrap().is_ok());
    }
}
