//! The public gRPC API, with reflection and health.

mod constraint;
pub mod input;
mod output;
mod parts;
mod tools;

use std::{io, sync::Arc, time::Duration};

use axum::middleware::from_fn_with_state;
use flotilla_cluster::security::{Acceptor, ServerTls, Socket};
use flotilla_proto::v1::{
    self,
    inference_server::{Inference, InferenceServer, SERVICE_NAME},
};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use prost::Message;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, service::Routes, transport::Server};
use tonic_health::{ServingStatus, server::HealthReporter};

use self::output::Reply;
use crate::{
    Error,
    account::Account,
    admission::Arrival,
    auth::{Gate, require_key},
    error::{ApiError, ApiResult},
    generation::Generation,
    listeners::Port,
    request,
    request_id::Identify,
    service::{Service, off_loop},
};

/// The empty name stands for the whole server.
const HEALTH_NAMES: [&str; 2] = ["", SERVICE_NAME];
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(60);

type Outcome<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

pub async fn serve(port: Port, service: Arc<Service>, shutdown: CancellationToken) -> Result<(), Error> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let failed = |error| Error::stopped("gRPC reflection service", error);
    let (reporter, health) = tonic_health::server::health_reporter();
    set_health(&reporter, ServingStatus::NotServing).await;
    let (Port { listener, tls, keys }, api) = (port, Api(service.clone()));
    let incoming = Acceptor::new(listener, move |stream, _| open(stream, tls.clone())).into_stream();
    let is_open = |path: &str| path.starts_with("/grpc.health.v1.Health/");
    let gate = Gate { keys, is_open, refuse: Arc::new(move |error| api.status(error).into_http()) };
    let routes = Routes::default()
        .add_service(
            InferenceServer::new(Api(service.clone())).max_decoding_message_size(service.limits.max_body_bytes),
        )
        .add_service(health)
        .add_service(reflection().build_v1().map_err(failed)?)
        .add_service(reflection().build_v1alpha().map_err(failed)?);
    Server::builder()
        .layer(tower::layer::layer_fn(Identify))
        .max_connection_age(service.limits.grpc_max_connection_age)
        .max_concurrent_streams(None)
        .http2_keepalive_interval(Some(KEEP_ALIVE_INTERVAL))
        .http2_keepalive_timeout(Some(service.limits.stalled_reader_timeout.min(KEEP_ALIVE_INTERVAL * 60)))
        .add_routes(routes.into_axum_router().layer(from_fn_with_state(gate, require_key)).into())
        .serve_with_incoming_shutdown(incoming, report_health(reporter, &service, shutdown))
        .await
        .map_err(|error| Error::stopped("gRPC server", error))
}

async fn open(stream: TcpStream, tls: Option<ServerTls>) -> io::Result<Socket> {
    match tls {
        Some(tls) => tls.accept(stream).await,
        None => Ok(Socket::new(stream)),
    }
}

/// Follows readiness until the shutdown.
async fn report_health(mut reporter: HealthReporter, service: &Service, shutdown: CancellationToken) {
    let (mut catalog, mut was_ready) = (service.catalog.subscribe(), false);
    loop {
        let is_ready = catalog.borrow_and_update().readiness().is_ok();
        if is_ready != std::mem::replace(&mut was_ready, is_ready) {
            set_health(&reporter, if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing }).await;
        }
        if !matches!(shutdown.run_until_cancelled(catalog.changed()).await, Some(Ok(()))) {
            break;
        }
    }
    set_health(&reporter, ServingStatus::NotServing).await;
    // This ends the watches, for which the shutdown would otherwise wait.
    for name in HEALTH_NAMES {
        reporter.clear_service_status(name).await;
    }
}

async fn set_health(reporter: &HealthReporter, status: ServingStatus) {
    for name in HEALTH_NAMES {
        reporter.set_service_status(name, status).await;
    }
}

#[derive(Clone)]
struct Api(Arc<Service>);

impl Api {
    fn status(&self, error: ApiError) -> Status {
        self.0.metrics.count_error(error.kind);
        output::status(error)
    }

    fn respond<T>(&self, result: ApiResult<T>) -> Outcome<T> {
        result.map(Response::new).map_err(|error| self.status(error))
    }

    async fn work_on<M: Message + 'static, T: Send + 'static>(
        &self,
        call: Request<M>,
        job: impl FnOnce(&Service, M) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let reservation = self.0.waiting_room.reserve(call.get_ref().encoded_len())?;
        self.0.work_on(reservation, move |service| job(service, call.into_inner())).await
    }

    async fn start<M: Message + Clone + 'static>(&self, call: Request<M>, read: Read<M>) -> ApiResult<Generation> {
        let (metadata, extensions, message) = call.into_parts();
        let account = Account::open("grpc", &metadata.into_headers(), &extensions);
        let reservation =
            self.0.waiting_room.reserve(message.encoded_len()).inspect_err(|error| account.failed(error))?;
        let arrival = Arrival::new(&self.0, account, reservation, move |_| Ok((read(message.clone())?, ())));
        let (prepared, ()) = arrival.prepare().await?;
        arrival.start(prepared).await
    }

    async fn whole<M: Message + Clone + 'static, R: Reply>(&self, call: Request<M>, read: Read<M>) -> ApiResult<R> {
        let mut generation = self.start(call, read).await?;
        let choices = generation.collect().await?;
        off_loop(move || Ok(R::new(&generation, choices, Some(generation.usage)))).await
    }

    async fn streamed<M: Message + Clone + 'static, R: Reply>(
        &self,
        call: Request<M>,
        read: Read<M>,
    ) -> ApiResult<Replies<R>> {
        let running = (self.clone(), Box::new(self.start(call, read).await?));
        let replies = stream::unfold(Some(running), |running| async {
            let (api, mut generation) = running?;
            Some(match generation.next().await {
                Ok(Some(delta)) => (Ok(R::new(&generation, vec![delta], None)), Some((api, generation))),
                Ok(None) => (Ok(R::new(&generation, Vec::new(), Some(generation.usage))), None),
                Err(error) => (Err(api.status(error)), None),
            })
        });
        Ok(replies.boxed())
    }
}

type Read<M> = fn(M) -> ApiResult<request::Request>;

#[tonic::async_trait]
impl Inference for Api {
    type ChatStreamStream = Replies<v1::ChatResponse>;
    type CompleteStreamStream = Replies<v1::CompleteResponse>;

    async fn chat(&self, call: Request<v1::ChatRequest>) -> Outcome<v1::ChatResponse> {
        self.respond(self.whole(call, input::chat).await)
    }

    async fn chat_stream(&self, call: Request<v1::ChatRequest>) -> Outcome<Self::ChatStreamStream> {
        self.respond(self.streamed(call, input::chat).await)
    }

    async fn complete(&self, call: Request<v1::CompleteRequest>) -> Outcome<v1::CompleteResponse> {
        self.respond(self.whole(call, input::completion).await)
    }

    async fn complete_stream(&self, call: Request<v1::CompleteRequest>) -> Outcome<Self::CompleteStreamStream> {
        self.respond(self.streamed(call, input::completion).await)
    }

    async fn embed(&self, call: Request<v1::EmbedRequest>) -> Outcome<v1::EmbedResponse> {
        let reply = async {
            let mut generation = self.start(call, input::embedding).await?;
            let vectors = generation.embeddings().await?;
            Ok(output::embedded(&generation, vectors))
        };
        self.respond(reply.await)
    }

    async fn list_models(&self, _: Request<v1::ListModelsRequest>) -> Outcome<v1::ListModelsResponse> {
        Ok(Response::new(v1::ListModelsResponse { models: self.0.models().into_iter().map(output::model).collect() }))
    }

    async fn get_model(&self, call: Request<v1::GetModelRequest>) -> Outcome<v1::Model> {
        self.respond(self.0.model(input::model(call.into_inner().model).as_deref()).map(output::model))
    }

    async fn tokenize(&self, call: Request<v1::TokenizeRequest>) -> Outcome<v1::TokenizeResponse> {
        let body = self.0.waiting_room.reserve(call.get_ref().encoded_len()).map_err(|error| self.status(error))?;
        self.respond(self.0.tokenize(body, |_| input::tokenize(call.into_inner()), output::tokenized).await)
    }

    async fn detokenize(&self, call: Request<v1::DetokenizeRequest>) -> Outcome<v1::DetokenizeResponse> {
        let job = |service: &Service, v1::DetokenizeRequest { model, tokens }| {
            let prompt = service.detokenize(input::model(model).as_deref(), &input::widen(tokens))?;
            Ok(v1::DetokenizeResponse { prompt })
        };
        self.respond(self.work_on(call, job).await)
    }
}
