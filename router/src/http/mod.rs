//! OpenAI's HTTP API, with vLLM's extensions.

pub mod embeddings;
mod farewell;
pub mod input;
mod output;
mod socket;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Request, State, rejection::PathRejection},
    http::{Method, Uri},
    middleware::{from_fn_with_state, map_response_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use flotilla_cluster::{
    Cluster,
    monitoring::{self, Metrics},
};
use futures::FutureExt;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use tower_http::cors::{AllowHeaders, CorsLayer};

pub use self::farewell::Farewell;
use self::{
    input::Fields,
    output::{Endpoint, Shape},
};
use crate::{
    Error,
    account::Account,
    admission::Arrival,
    auth::{Gate, require_key},
    catalog::ModelCard,
    error::{ApiError, ApiResult, ErrorKind, excerpt},
    listeners::Port,
    page::{self, Overview},
    request,
    request_id::Identify,
    service::Service,
};

type Shared = State<Arc<Service>>;

pub async fn serve(
    Port { listener, tls, keys }: Port,
    service: Arc<Service>,
    cluster: Cluster,
    metrics: Metrics,
    shutdown: CancellationToken,
) -> Result<(), Error> {
    let listener = socket::accept(listener, tls, service.limits.stalled_reader_timeout);
    let gate = Gate { keys, is_open, refuse: Arc::new(IntoResponse::into_response) };
    let (catalog, farewell) = (service.catalog.subscribe(), service.farewell.clone());
    let stop = {
        let farewell = farewell.clone();
        async move {
            shutdown.cancelled().await;
            farewell.finish().await;
        }
    };
    let readiness = move || match farewell.has_begun() {
        true => Err("this router is stopping".to_owned()),
        false => catalog.borrow().readiness(),
    };
    let guard = from_fn_with_state(gate, require_key);
    // Without CORS, so that no other site can read it. The page's own files must load before it can ask for a key.
    let status = Overview::new(cluster, service.clone()).route().method_not_allowed_fallback(wrong_method);
    let page = (status.route_layer(guard.clone()).merge(page::files()))
        .layer(map_response_with_state(service.clone(), farewell::announce));
    let routes = Router::new()
        .route("/v1/chat/completions", post(chat))
        .route("/v1/completions", post(complete))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/v1/responses", post(respond))
        .route("/generate", post(generate_natively).put(generate_natively))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*id}", get(get_model))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .with_state(service.clone())
        .merge(monitoring::routes(metrics, readiness))
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(guard)
        .layer(map_response_with_state(service.clone(), farewell::announce))
        .layer(map_response_with_state(service, count_error))
        .layer(tower::layer::layer_fn(Identify))
        .layer(CorsLayer::permissive().allow_headers(AllowHeaders::mirror_request()))
        .merge(page);
    let server = axum::serve(listener, routes.into_make_service()).with_graceful_shutdown(stop);
    server.await.map_err(|error| Error::stopped("HTTP server", error))
}

/// Probes and scrapers have no key.
fn is_open(path: &str) -> bool {
    matches!(path, "/health" | "/ready" | "/metrics")
}

async fn chat(State(service): Shared, request: Request) -> ApiResult<Response> {
    generate(service, request, |fields| Ok((input::chat(fields)?, input::presentation(fields, Endpoint::Chat)?))).await
}

async fn complete(State(service): Shared, request: Request) -> ApiResult<Response> {
    generate(service, request, |fields| {
        Ok((input::completion(fields)?, input::presentation(fields, Endpoint::Completion)?))
    })
    .await
}

async fn respond(State(service): Shared, request: Request) -> ApiResult<Response> {
    generate(service, request, input::responses).await
}

async fn generate_natively(State(service): Shared, request: Request) -> ApiResult<Response> {
    generate(service, request, input::generate).await
}

async fn generate<S: Shape>(
    service: Arc<Service>,
    request: Request,
    read: fn(&mut Fields) -> ApiResult<(request::Request, S)>,
) -> ApiResult<Response> {
    let account = Account::open("http", request.headers(), request.extensions());
    let (body, reservation) = input::read_body(request, &service).await.inspect_err(|error| account.failed(error))?;
    let arrival =
        Arrival::new(&service, account, reservation, move |service| read(&mut input::parse(&body, &service.limits)?));
    let (prepared, shape) = arrival.prepare().await.map_err(|error| error.renamed(S::FIELD_NAMES))?;
    let start = arrival.start(prepared).boxed();
    match shape.is_streamed() {
        false => output::whole(start.await?, shape).await,
        true => output::stream(service, start, shape).await,
    }
}

async fn tokenize(State(service): Shared, request: Request) -> ApiResult<Response> {
    let (body, reservation) = input::read_body(request, &service).await?;
    let read = move |service: &Service| input::tokenize(&mut input::parse(&body, &service.limits)?);
    service.tokenize(reservation, read, |tokenized| output::tokenized(&tokenized)).await
}

async fn detokenize(State(service): Shared, request: Request) -> ApiResult<Response> {
    answer(&service, request, |service, mut fields| {
        let (model, tokens): (_, Vec<i64>) = (input::model(&mut fields)?, fields.required("tokens")?);
        Ok(output::json(&json!({"prompt": service.detokenize(model.as_deref(), &tokens)?})))
    })
    .await
}

async fn answer(
    service: &Arc<Service>,
    request: Request,
    job: fn(&Service, Fields) -> ApiResult<Response>,
) -> ApiResult<Response> {
    let (body, reservation) = input::read_body(request, service).await?;
    service.work_on(reservation, move |service| job(service, input::parse(&body, &service.limits)?)).await
}

async fn list_models(State(service): Shared) -> Json<Value> {
    Json(json!({"object": "list", "data": service.models().iter().map(describe).collect::<Vec<_>>()}))
}

async fn get_model(State(service): Shared, id: Result<Path<String>, PathRejection>) -> ApiResult<Json<Value>> {
    let Path(id) = id.map_err(|error| ApiError::field("model", format!("is not a valid name: {error}")))?;
    Ok(Json(describe(&service.model(Some(&id))?)))
}

fn describe(ModelCard { id, created, max_model_len, parent }: &ModelCard) -> Value {
    let mut card = json!({"id": id, "object": "model", "created": created, "owned_by": "flotilla", "max_model_len": max_model_len});
    if let Some(parent) = parent {
        card["parent"] = json!(parent);
    }
    card
}

async fn unknown_route(method: Method, uri: Uri) -> ApiError {
    let routes = "/v1/chat/completions, /v1/completions, /v1/responses, /v1/embeddings, /v1/models, /generate, \
        /tokenize and /detokenize";
    ErrorKind::UnknownRoute.because(format!("there is no {method} {}. The API has {routes}", excerpt(uri.path())))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ErrorKind::WrongMethod.because(format!("{} does not accept {method}; see the Allow header", excerpt(uri.path())))
}

async fn count_error(State(service): Shared, response: Response) -> Response {
    if let Some(&kind) = response.extensions().get() {
        service.metrics.count_error(kind);
    }
    response
}
