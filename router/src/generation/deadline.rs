//! The time by which a client wants its whole answer.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::error::{ApiResult, ErrorKind};

/// Drops `work`, and so cancels its sequences, once `allowed` has passed since `arrival`.
pub async fn within<T>(
    allowed: Option<Duration>,
    arrival: Instant,
    work: impl Future<Output = ApiResult<T>>,
) -> ApiResult<T> {
    let Some(allowed) = allowed else { return work.await };
    timeout_at(arrival + allowed, work).await.unwrap_or_else(|_| {
        Err(ErrorKind::DeadlineExceeded
            .because(format!("the answer was not complete within {allowed:?} (`deadline_ms`)")))
    })
}
