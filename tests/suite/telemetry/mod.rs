//! Metrics, traces and logs say what happened, and nothing that a client wrote.

mod logs;
mod metrics;
mod traces;

use flotilla_proto::v1::inference_client::InferenceClient;
use flotilla_proto::v1::{self, prompt};
use flotilla_tests::{MODEL, Server};
use tonic::Request;

/// A completion of five tokens over gRPC. Gives the response's request id.
async fn complete_over_grpc(server: &Server, metadata: &[(&'static str, &str)]) -> String {
    let mut call = Request::new(v1::CompleteRequest {
        model: MODEL.into(),
        prompts: vec![v1::Prompt { kind: Some(prompt::Kind::TokenIds(v1::TokenIds { ids: vec![1, 2, 3] })) }],
        options: Some(v1::GenerationOptions { max_tokens: Some(5), ignore_eos: true, ..Default::default() }),
        echo: false,
    });
    for (name, value) in metadata {
        call.metadata_mut().insert(*name, value.parse().unwrap());
    }
    let mut client = InferenceClient::connect(format!("http://{}", server.grpc_address)).await.unwrap();
    client.complete(call).await.unwrap().metadata().get("x-request-id").unwrap().to_str().unwrap().to_owned()
}
