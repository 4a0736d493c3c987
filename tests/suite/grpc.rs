//! The gRPC API gives what the HTTP API gives.

use flotilla_proto::v1::inference_client::InferenceClient;
use flotilla_proto::v1::{self, FinishReason, GenerationOptions, prompt};
use flotilla_tests::{Case, Checkpoint, Choice, Logprobs, MODEL, Reference, Server, assert_names, in_time};
use futures::TryStreamExt;
use serde_json::json;
use tonic::Code;
use tonic::transport::Channel;

pub async fn connect(server: &Server) -> InferenceClient<Channel> {
    InferenceClient::connect(format!("http://{}", server.grpc_address)).await.unwrap()
}

pub fn greedy(case: &Case) -> GenerationOptions {
    GenerationOptions {
        max_tokens: Some(case.greedy.len() as u32),
        temperature: Some(0.0),
        ignore_eos: true,
        logprobs: Some(5),
        prompt_logprobs: Some(0),
        return_token_ids: true,
        ..Default::default()
    }
}

fn completion(ids: &[u32], options: GenerationOptions) -> v1::CompleteRequest {
    let prompt = v1::Prompt { kind: Some(prompt::Kind::TokenIds(v1::TokenIds { ids: ids.into() })) };
    v1::CompleteRequest { model: MODEL.into(), prompts: vec![prompt], options: Some(options), echo: false }
}

fn messages(case: &Case) -> Vec<v1::Message> {
    let messages = case.messages.as_ref().unwrap().as_array().unwrap().iter();
    messages
        .map(|message| v1::Message {
            role: message["role"].as_str().unwrap().into(),
            content: message["content"].as_str().map(Into::into),
            ..Default::default()
        })
        .collect()
}

/// Joins the pieces of one choice, in the form that the HTTP tests check.
pub fn joined(pieces: impl IntoIterator<Item = v1::Choice>) -> Choice {
    let mut choice = Choice::default();
    for piece in pieces {
        choice.finish_reason = match piece.finish_reason() {
            FinishReason::Unspecified => String::new(),
            FinishReason::Stop => "stop".into(),
            FinishReason::Length => "length".into(),
            FinishReason::ToolCalls => "tool_calls".into(),
        };
        choice.text += &piece.text;
        choice.ids.extend(piece.token_ids);
        choice.prompt_ids.extend(piece.prompt_token_ids);
        for entry in piece.logprobs {
            let top =
                entry.top_logprobs.iter().map(|it| (format!("token_id:{}", it.id), it.logprob().into())).collect();
            choice.logprobs.push(Logprobs { logprob: entry.token.unwrap().logprob().into(), top });
        }
        for token in piece.prompt_logprobs.into_iter().map(|entry| entry.token.unwrap()) {
            let entry = token.logprob.map(|logprob| json!({token.id.to_string(): {"logprob": logprob}}));
            choice.prompt_logprobs.push(entry.into());
        }
    }
    choice
}

#[tokio::test]
async fn every_call_gives_the_recorded_answers() {
    let case = Reference::of("llama").case("chat");
    let server = Server::of("llama", "").await;
    let mut client = connect(&server).await;
    let complete = completion(&case.prompt_ids, greedy(&case));
    let chat = v1::ChatRequest { messages: messages(&case), options: Some(greedy(&case)), ..Default::default() };
    let check = |how: &str, pieces: Vec<v1::Choice>, usage: Option<v1::Usage>| {
        let (choice, usage) = (joined(pieces), usage.unwrap());
        case.check(&choice, how);
        case.check_prompt_logprobs(&choice, how);
        assert_eq!((usage.prompt_tokens, usage.completion_tokens, usage.total_tokens), (50, 24, 74), "{how}");
    };

    let reply = client.complete(complete.clone()).await.unwrap().into_inner();
    check("Complete", reply.choices, reply.usage);
    let reply = client.chat(chat.clone()).await.unwrap().into_inner();
    check("Chat", reply.choices, reply.usage);

    let mut replies: Vec<_> = client.complete_stream(complete).await.unwrap().into_inner().try_collect().await.unwrap();
    let usage = replies.pop().unwrap().usage;
    check("CompleteStream", replies.into_iter().flat_map(|reply| reply.choices).collect(), usage);
    let mut replies: Vec<_> = client.chat_stream(chat).await.unwrap().into_inner().try_collect().await.unwrap();
    let usage = replies.pop().unwrap().usage;
    check("ChatStream", replies.into_iter().flat_map(|reply| reply.choices).collect(), usage);

    let request = v1::TokenizeRequest { messages: messages(&case), ..Default::default() };
    assert_eq!(client.tokenize(request).await.unwrap().into_inner().tokens, case.prompt_ids);
    let request = v1::DetokenizeRequest { tokens: case.prompt_ids.clone(), ..Default::default() };
    assert_eq!(Some(client.detokenize(request).await.unwrap().into_inner().prompt), case.prompt_text);
    let models = client.list_models(v1::ListModelsRequest {}).await.unwrap().into_inner().models;
    assert_eq!((models.len(), &*models[0].id, models[0].max_model_len), (1, MODEL, 4096));
}

#[tokio::test]
async fn sampling_options_mean_the_same_in_both_protocols() {
    let server = Server::of("llama", "").await;
    let options = GenerationOptions {
        max_tokens: Some(60),
        min_tokens: 10,
        n: Some(4),
        seed: Some(-5),
        temperature: Some(1.3),
        top_p: Some(0.8),
        top_k: Some(30),
        min_p: Some(0.1),
        repetition_penalty: Some(1.2),
        presence_penalty: Some(-0.5),
        frequency_penalty: Some(0.3),
        logit_bias: [(32, 4.0), (33, 3.0)].into(),
        stop: vec!["B".into()],
        stop_token_ids: vec![32],
        ..Default::default()
    };
    let over_http = server.choices(json!({
        "prompt": [1, 2, 3], "max_tokens": 60, "min_tokens": 10, "n": 4, "seed": -5, "temperature": 1.3, "top_p": 0.8,
        "top_k": 30, "min_p": 0.1, "repetition_penalty": 1.2, "presence_penalty": -0.5, "frequency_penalty": 0.3,
        "logit_bias": {"32": 4, "33": 3}, "stop": "B", "stop_token_ids": [32],
    }));
    let over_grpc = connect(&server).await.complete(completion(&[1, 2, 3], options)).await.unwrap().into_inner();
    let outcome = |choice: Choice| (choice.text, choice.finish_reason);
    assert_eq!(
        over_grpc.choices.into_iter().map(|choice| outcome(joined([choice]))).collect::<Vec<_>>(),
        over_http.await.into_iter().map(outcome).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn bad_requests_get_the_standard_codes() {
    let server = Server::of("llama", "").await;
    let mut client = connect(&server).await;
    let plain = GenerationOptions::default;
    for (request, code, cause) in [
        (v1::CompleteRequest::default(), Code::InvalidArgument, "prompt"),
        (completion(&[544], plain()), Code::InvalidArgument, "544"),
        (
            completion(&[1], GenerationOptions { temperature: Some(f64::NAN), ..plain() }),
            Code::InvalidArgument,
            "temperature",
        ),
        (completion(&[1], GenerationOptions { max_tokens: Some(u32::MAX), ..plain() }), Code::InvalidArgument, "4096"),
        // Above gRPC's usual 4 MiB, and within our own limit.
        (completion(&vec![300; 2_200_000], plain()), Code::InvalidArgument, "4096"),
        (v1::CompleteRequest { model: "other".into(), ..completion(&[1], plain()) }, Code::NotFound, "other"),
    ] {
        let status = client.complete(request).await.unwrap_err();
        assert_eq!(status.code(), code, "{status}");
        assert_names(status.message(), &[cause]);
    }
}

#[tokio::test]
async fn a_stream_can_be_cancelled_and_reports_a_worker_that_is_not_replaced_in_time() {
    // A lost worker sits out for 250 ms, so the stream cannot resume before this has passed.
    let server = Server::start(&Checkpoint::with_long_context(), "--resume-timeout 1ms").await;
    let mut client = connect(&server).await;
    let endless = GenerationOptions { max_tokens: Some(120_000), ignore_eos: true, ..Default::default() };
    let mut start = async || {
        let mut stream = client.complete_stream(completion(&[1], endless.clone())).await.unwrap().into_inner();
        stream.message().await.unwrap().unwrap();
        stream
    };
    drop(start().await);
    server.await_idle().await;

    let stream = start().await;
    server.workers[0].signal(libc::SIGKILL);
    assert_eq!(in_time("an error", stream.try_collect::<Vec<_>>()).await.unwrap_err().code(), Code::Unavailable);
}
