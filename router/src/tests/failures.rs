use tokio::{io::AsyncWriteExt, net::TcpStream};
use tonic::Status;

use super::{
    scripted::{Cue, update},
    *,
};

const STREAMED: &str = r#"{"prompt": "a", "stream": true, "logprobs": 20}"#;

impl Stage {
    /// Sends a request on a connection that nobody reads, and waits until the coordinator has it.
    async fn hold(&self, cue: Cue, body: &str) -> TcpStream {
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

    stage.coordinator.cue(Cue::Send(vec![Ok(update(&[], None)), Err(Status::unavailable("lost"))]));
    error_of(stage.send(COMPLETE, STREAMED).await, 503).await;

    stage.coordinator.cue(Cue::Send(vec![Ok(update(&[97], None)), Err(Status::unavailable("lost"))]));
    let chunks = stage.stream(COMPLETE, json!({"prompt": "a"})).await;
    assert_eq!([&chunks[0]["choices"][0]["text"], &chunks[1]["error"]["code"]], ["a", "unavailable"]);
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
async fn requests_go_to_the_least_loaded_serving_replica_and_get_503_without_one() {
    let stage = Stage::new().await;
    let second = ReplicaRecord { id: "b".into(), ..stage.replica.clone() };
    let _busy = stage.hold(Cue::Send(vec![Ok(update(&[97], None))]), STREAMED).await;
    stage.cluster.put(&second).await.unwrap();
    eventually(async || stage.call_for(COMPLETE, json!({"prompt": "a"})).await.replica == "b").await;

    for replica in [stage.replica.clone(), second] {
        let failed = ReplicaRecord { state: ReplicaState::Failed, last_error: Some("it died".into()), ..replica };
        stage.cluster.put(&failed).await.unwrap();
    }
    eventually(async || stage.get("/ready").await.status() == 503).await;
    let error = error_of(stage.send(COMPLETE, STREAMED).await, 503).await;
    assert!(error["message"].as_str().unwrap().contains("it died"));
}
