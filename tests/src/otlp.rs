//! A receiver of OTLP spans, over gRPC and HTTP on one port.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::routing::post;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{TraceService, TraceServiceServer};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use prost::Message;
use serde_json::{Value, json};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, service::Routes};

#[derive(Clone, Debug)]
pub struct Span {
    pub name: String,
    pub trace: String,
    pub id: String,
    pub parent: String,
    pub has_failed: bool,
    /// Its own, and its process's.
    pub attributes: BTreeMap<String, Value>,
}

#[derive(Clone)]
pub struct Receiver {
    pub url: String,
    spans: Arc<Mutex<Vec<Span>>>,
}

impl Receiver {
    /// It runs until the test ends.
    pub fn start() -> Self {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let receiver = Self { url: format!("http://{}", incoming.local_addr().unwrap()), spans: Arc::default() };
        let keeper = receiver.clone();
        let export = move |body: Bytes| async move { keeper.keep(Message::decode(body).unwrap()) };
        let routes = Routes::from(axum::Router::new().route("/v1/traces", post(export)));
        let routes = routes.add_service(TraceServiceServer::new(receiver.clone()));
        tokio::spawn(Server::builder().accept_http1(true).add_routes(routes).serve_with_incoming(incoming));
        receiver
    }

    pub fn spans(&self) -> Vec<Span> {
        self.spans.lock().unwrap().clone()
    }

    fn keep(&self, export: ExportTraceServiceRequest) {
        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        for batch in export.resource_spans {
            let process = batch.resource.unwrap_or_default().attributes;
            for span in batch.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                assert!(span.start_time_unix_nano <= span.end_time_unix_nano, "{span:?}");
                let attribute = |pair: &KeyValue| (pair.key.clone(), pair.value.as_ref().map_or(Value::Null, plain));
                self.spans.lock().unwrap().push(Span {
                    trace: hex(&span.trace_id),
                    id: hex(&span.span_id),
                    parent: hex(&span.parent_span_id),
                    has_failed: span.status.is_some_and(|status| status.code() == StatusCode::Error),
                    attributes: process.iter().chain(&span.attributes).map(attribute).collect(),
                    name: span.name,
                });
            }
        }
    }
}

fn plain(value: &AnyValue) -> Value {
    match &value.value {
        Some(any_value::Value::StringValue(text)) => json!(text),
        Some(any_value::Value::IntValue(number)) => json!(number),
        Some(any_value::Value::DoubleValue(number)) => json!(number),
        Some(any_value::Value::ArrayValue(list)) => list.values.iter().map(plain).collect(),
        other => json!(format!("{other:?}")),
    }
}

#[tonic::async_trait]
impl TraceService for Receiver {
    async fn export(
        &self,
        call: Request<ExportTraceServiceRequest>,
    ) -> tonic::Result<Response<ExportTraceServiceResponse>> {
        self.keep(call.into_inner());
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}
