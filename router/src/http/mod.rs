//! OpenAI's HTTP API, with vLLM's extensions.

mod input;
mod output;
mod socket;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, Request, State, rejection::PathRejection},
    http::{Method, Uri},
    middleware::map_response_with_state,
    response::Response,
    routing::{get, post},
};
use flotilla_cluster::monitoring::{self, Metrics};
use futures::FutureExt;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tower_http::cors::{AllowHeaders, CorsLayer};

use self::{
    input::Fields,
    output::{Delivery, Endpoint, Presentation},
};
use crate::{
    Error,
    admission::Arrival,
    catalog::ModelCard,
    error::{ApiError, ApiResult, ErrorKind, excerpt},
    request,
    service::Service,
};

type Shared = State<Arc<Service>>;

pub async fn serve(
    listener: TcpListener,
    service: Arc<Service>,
    metrics: Metrics,
    shutdown: CancellationToken,
) -> Result<(), Error> {
    let listener = socket::Listener::new(listener, service.limits.stalled_reader_timeout);
    let catalog = service.catalog.subscribe();
    let routes = Router::new()
        .route("/v1/chat/completions", post(chat))
        .route("/v1/completions", post(complete))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*id}", get(get_model))
        .route("/tokenize", post(tokenize))
        .route("/detokenize", post(detokenize))
        .with_state(service.clone())
        .merge(monitoring::routes(metrics, move || catalog.borrow().readiness()))
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(map_response_with_state(service, count_error))
        .layer(CorsLayer::permissive().allow_headers(AllowHeaders::mirror_request()));
    let server = axum::serve(listener, routes.into_make_service()).with_graceful_shutdown(shutdown.cancelled_owned());
    server.await.map_err(|error| Error::stopped("HTTP server", error))
}

async fn chat(State(service): Shared, request: Request) -> ApiResult<Response> {
    generate(service, request, Endpoint::Chat, input::chat).await
}

async fn complete(State(service): Shared, request: Request) -> ApiResult<Response> {
    generate(service, request, Endpoint::Completion, input::completion).await
}

async fn generate(
    service: Arc<Service>,
    request: Request,
    endpoint: Endpoint,
    read: fn(&mut Fields) -> ApiResult<request::Request>,
) -> ApiResult<Response> {
    let (body, reservation) = input::read_body(request, &service).await?;
    let arrival = Arrival::new(&service, reservation, move |service| {
        let mut fields = input::parse(&body, &service.limits)?;
        let presentation = input::presentation(&mut fields, endpoint)?;
        Ok((read(&mut fields)?, presentation))
    });
    let (prepared, presentation): (_, Presentation) = arrival.prepare().await?;
    let start = arrival.start(prepared).boxed();
    match presentation.delivery {
        Delivery::Whole => output::whole(start.await?, presentation).await,
        Delivery::Streamed(_) => output::stream(service, start, presentation).await,
    }
}

async fn tokenize(State(service): Shared, request: Request) -> ApiResult<Response> {
    answer(&service, request, |service, mut fields| {
        Ok(output::tokenized(&service.tokenize(input::tokenize(&mut fields)?)?))
    })
    .await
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

fn describe(ModelCard { id, created, max_model_len }: &ModelCard) -> Value {
    json!({"id": id, "object": "model", "created": created, "owned_by": "flotilla", "max_model_len": max_model_len})
}

async fn unknown_route(method: Method, uri: Uri) -> ApiError {
    let routes = "/v1/chat/completions, /v1/completions, /v1/models, /tokenize and /detokenize";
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
