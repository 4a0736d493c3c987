use tokio::{io::AsyncWriteExt, net::TcpStream};
use tonic::Status;

use super::{
    scripted::{Cue, update},
    *,
};

pub const STREAMED: &str = r#"{"prompt": "a", "stream": true, "logprobs": 20}"#;

impl Stage {
    /// Sends a request on a connection that nobody reads, and waits until the coordinator has it.
    pub(super) async fn hold(&self, cue: Cue, body: &str) -> TcpStream {
        let calls = self.coordinator.calls().len();
        self.coordinator.cue(cue);
        let mut connection = TcpStream::connect(self.http).await.unwrap();
        let request = format!("POST {COMPLETE} HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        connection.write_all(request.as_bytes()).await.unwrap();
        eventually(async || self.coordinator.calls().len() > calls).await;
        connection
    }
}

#[tokio::test]
async fn an_error_is_a_status_before_the_first_token_and_an_event_after() {
    let stage = Stage::new().await;
    stage.coordinator.cue(Cue::Refuse(Status::resource_exhausted("full")));
    let response = stage.send(COMPLETE, STREAMED).await;
    assert_eq!(response.headers()["retry-after"], "1");
    error_of(response, 429).await;

    stage.coordinator.cue(Cue::Send(vec![Ok(update(&[], None)), Err(Status::internal("fault"))]));
    error_of(stage.send(COMPLETE, STREAMED).await, 500).await;

    stage.coordinator.cue(Cue::Send(vec![Ok(update(&[97], None)), Err(Status::internal("fault"))]));
    let chunks = stage.stream(COMPLETE, json!({"prompt": "a"})).await;
    assert_eq!([&chunks[0]["choices"][0]["text"], &chunks[1]["error"]["code"]], ["a", "internal_error"]);
}

#[tokio::test]
async fn a_client_that_leaves_cancels_its_sequence_whether_queued_or_decoding() {
    let stage = Stage::new().await;
    for (body, tokens) in [(STREAMED, &[][..]), (STREAMED, &[97]), (r#"{"prompt": "a"}"#, &[97])] {
        let connection = stage.hold(Cue::Send(vec![Ok(update(tokens, None))]), body).await;
        assert_eq!(stage.coordinator.open_streams(), 1);
        drop(connection);
        eventually(async || stage.coordinator.open_streams() == 0).await;
    }
}

#[tokio::test]
async fn a_client_that_stops_reading_is_dropped_and_delays_nobody() {
    let limits = Limits { stalled_reader_timeout: Duration::from_millis(300), ..Limits::default() };
    let stage = Stage::with(checkpoint(), limits).await;
    let _connection = stage.hold(Cue::Flood, STREAMED).await;
    assert_eq!(stage.post(COMPLETE, json!({"prompt": "a", "max_tokens": 2})).await["choices"][0]["text"], "xx");
    eventually(async || stage.coordinator.open_streams() == 0).await;
}

#[tokio::test]
async fn a_stream_with_no_token_yet_is_kept_alive() {
    let stage = Stage::new().await;
    stage.coordinator.cue(Cue::Send(vec![Ok(update(&[], None))]));
    assert_eq!(stage.send(COMPLETE, STREAMED).await.chunk().await.unwrap().unwrap(), ": keep-alive\n\n");
}

#[tokio::test]
async fn waiting_requests_hold_their_bytes_until_they_end() {
    let stage = Stage::with(checkpoint(), Limits { max_waiting_bytes: 300, ..Limits::default() }).await;
    let body = json!({"prompt": "a".repeat(40)}).to_string();
    let waiting = stage.hold(Cue::Send(vec![Ok(update(&[], None))]), &body).await;
    error_of(stage.send(COMPLETE, body.clone()).await, 429).await;
    drop(waiting);
    eventually(async || stage.send(COMPLETE, body.clone()).await.status() == 200).await;
}

#[tokio::test]
async fn requests_avoid_a_replica_that_is_busy_with_any_router_or_full_or_cordoned() {
    let stage = Stage::new().await;
    let (a, b) = (stage.replica.clone(), replica_of("b", &stage.spec));
    let goes_to = async |replica: &str| {
        let next = async || stage.call_for(COMPLETE, json!({"prompt": "a"})).await.replica == replica;
        eventually(async || next().await && next().await && next().await).await;
    };
    let _busy = stage.hold(Cue::Send(vec![Ok(update(&[97], None))]), STREAMED).await;
    stage.coordinator.report([a.clone(), b.clone()]);
    goes_to("b").await;
    let b = ReplicaPulse { sequences: 9, ..b };
    stage.coordinator.report([a.clone(), b.clone()]);
    goes_to("a").await;

    let full = || stage.coordinator.cue(Cue::Refuse(Status::resource_exhausted("full")));
    full();
    assert_eq!(stage.call_for(COMPLETE, json!({"prompt": "a"})).await.replica, "b");
    full();
    full();
    error_of(stage.send(COMPLETE, STREAMED).await, 429).await;

    stage.coordinator.report([ReplicaPulse { accepts: Accepts::Resumes.into(), ..a }, b]);
    goes_to("b").await;
}

#[tokio::test]
async fn a_router_that_is_stopped_finishes_its_requests_even_through_a_resume() {
    let stage = Stage::new().await;
    stage.go_down().await;
    let (answer, ()) = tokio::join!(stage.post(COMPLETE, json!({"prompt": "a", "max_tokens": 3})), async {
        stage.await_metric("held_sequences", 1).await;
        stage.shutdown.cancel();
        eventually(async || TcpStream::connect(stage.http).await.is_err()).await;
        assert!(!stage.served.is_finished());
        stage.coordinator.cue(Cue::Break(2, Status::unavailable("lost")));
        stage.coordinator.report([stage.formed_again(1)]);
    });
    assert_eq!(answer["choices"][0]["text"], "xxx");
    stage.served.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_router_that_cannot_wait_says_so_to_open_held_and_new_requests() {
    let stage = Stage::new().await;
    stage.coordinator.cue(Cue::Send(vec![Ok(update(&[97], None))]));
    let open = stage.send(COMPLETE, STREAMED).await;
    stage.go_down().await;
    let (held, ()) = tokio::join!(stage.send(COMPLETE, STREAMED), async {
        stage.await_metric("held_sequences", 1).await;
        stage.router.abandon();
    });
    for response in [open, held, stage.send(COMPLETE, STREAMED).await] {
        let text = response.text().await.unwrap();
        assert!(text.contains("the server is stopping"), "{text}");
    }
}
