use flotilla_proto::v1::{self, inference_client::InferenceClient};
use futures::TryStreamExt;
use tonic::{Code, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::*;

async fn channel(stage: &Stage) -> Channel {
    Channel::from_shared(format!("http://{}", stage.grpc)).unwrap().connect().await.unwrap()
}

#[tokio::test]
async fn a_chat_asks_the_coordinator_for_the_same_as_over_http() {
    let stage = Stage::new().await;
    let mut client = InferenceClient::new(channel(&stage).await);
    let cue = [("cue".to_owned(), prost_types::Value::from(3.0))];
    let request = v1::ChatRequest {
        model: MODEL.into(),
        messages: vec![v1::Message { role: "user".into(), content: Some("hi".into()), ..Default::default() }],
        template: Some(v1::TemplateOptions {
            chat_template_kwargs: Some(prost_types::Struct { fields: cue.into() }),
            ..Default::default()
        }),
        options: Some(v1::GenerationOptions {
            seed: Some(5),
            top_p: Some(0.9),
            logprobs: Some(2),
            logit_bias: [(3, -1.0)].into(),
            stop: vec!["!".into()],
            forced_token_ids: ids("é!"),
            ..Default::default()
        }),
        ..Default::default()
    };
    let whole = client.chat(request.clone()).await.unwrap().into_inner();
    let over_grpc = stage.coordinator.calls().pop().unwrap();
    let body = json!({"messages": user("hi"), "chat_template_kwargs": {"cue": 3}, "seed": 5, "top_p": 0.9,
        "logprobs": true, "top_logprobs": 2, "logit_bias": {"3": -1}, "forced_token_ids": ids("é!")});
    assert_eq!(
        GenerateRequest { request_id: whole.id.replace("chatcmpl-", ""), ..stage.call_for(CHAT, body).await },
        over_grpc
    );

    let choice = &whole.choices[0];
    assert_eq!((&choice.text[..], choice.finish_reason()), ("é", v1::FinishReason::Stop));
    assert_eq!(choice.logprobs[0].token.as_ref().unwrap().bytes, [0xC3]);
    let pieces: Vec<_> = client.chat_stream(request).await.unwrap().into_inner().try_collect().await.unwrap();
    assert_eq!(pieces.iter().flat_map(|piece| &piece.choices).map(|choice| &choice.text[..]).collect::<String>(), "é");
    assert_eq!(pieces.last().unwrap().usage, whole.usage);
}

#[tokio::test]
async fn errors_have_the_standard_codes() {
    let stage = Stage::new().await;
    let mut client = InferenceClient::new(channel(&stage).await);
    let empty = client.complete(v1::CompleteRequest::default()).await.unwrap_err();
    assert_eq!((empty.code(), empty.message()), (Code::InvalidArgument, "`prompt` must not be empty"));
    let unknown = client.get_model(v1::GetModelRequest { model: "é\n".repeat(9999) }).await.unwrap_err();
    assert_eq!(unknown.code(), Code::NotFound);
}

#[tokio::test]
async fn health_follows_readiness() {
    let stage = Stage::new().await;
    let mut health = HealthClient::new(channel(&stage).await);
    for (replica, status) in [(None, ServingStatus::NotServing), (Some(stage.formed_again(1)), ServingStatus::Serving)]
    {
        stage.coordinator.report(replica);
        for service in ["", "flotilla.v1.Inference"] {
            let check = HealthCheckRequest { service: service.into() };
            eventually(async || health.check(check.clone()).await.unwrap().get_ref().status() == status).await;
        }
    }
}
