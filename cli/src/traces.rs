//! Exports spans over OTLP, as the standard `OTEL_*` variables say. Nothing that serves ever waits for the receiver.

use std::{
    env, fs,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use flotilla_proto::internal::BUILD;
use opentelemetry::{KeyValue, trace::TracerProvider};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    resource::{EnvResourceDetector, TelemetryResourceDetector},
    trace::{self, SdkTracerProvider, SpanData},
};
use tokio::runtime::{self, Runtime};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::flags::host_name;

/// The most that a receiver can delay the exit.
const FLUSH_TIME: Duration = Duration::from_secs(2);

static PROVIDER: OnceLock<SdkTracerProvider> = OnceLock::new();
/// The last export failed.
static IS_FAILING: AtomicBool = AtomicBool::new(false);

/// Does nothing unless a receiver is named.
pub fn start(service: &'static str) -> anyhow::Result<()> {
    if !is_wanted()? {
        return Ok(());
    }
    let runtime = runtime::Builder::new_multi_thread().worker_threads(1).thread_name("otlp").enable_all().build()?;
    let otlp = runtime.block_on(async { connect() }).context("cannot export traces as the OTEL_* variables ask")?;
    let exporter = Exporter { otlp, runtime };
    let provider = SdkTracerProvider::builder().with_resource(resource(service)).with_batch_exporter(exporter).build();
    flotilla_cluster::trace::install(PROVIDER.get_or_init(|| provider).tracer("flotilla"));
    Ok(())
}

/// Sends the spans that have ended, unless the receiver is known to be gone. Call it last.
pub fn flush() {
    let provider = PROVIDER.get().filter(|_| !IS_FAILING.load(Relaxed));
    if let Some(Err(error)) = provider.map(|provider| provider.shutdown_with_timeout(FLUSH_TIME)) {
        tracing::debug!("the last spans were not exported: {error}");
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The variable for traces, or else the one for every signal: its name and its value.
fn setting(suffix: &str) -> Option<(String, String)> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"));
    names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
}

fn is_wanted() -> anyhow::Result<bool> {
    if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(false);
    }
    match variable("OTEL_TRACES_EXPORTER").map(|name| name.to_lowercase()).as_deref() {
        None => Ok(setting("ENDPOINT").is_some()),
        Some("none") => Ok(false),
        Some(names) if names.split(',').any(|name| name.trim() == "otlp") => Ok(true),
        Some(other) => bail!("OTEL_TRACES_EXPORTER is {other:?}; use otlp or none"),
    }
}

fn connect() -> anyhow::Result<SpanExporter> {
    let file = |suffix| {
        let read = |(name, path)| fs::read(&path).with_context(|| format!("cannot read {name}, {path:?}"));
        setting(suffix).map(read).transpose()
    };
    let (authority, identity) = (file("CERTIFICATE")?, file("CLIENT_CERTIFICATE")?.zip(file("CLIENT_KEY")?));
    let (name, protocol) = setting("PROTOCOL").unwrap_or_default();
    match protocol.to_lowercase().as_str() {
        "" | "http/protobuf" => over_http(authority, identity),
        "grpc" => over_grpc(authority, identity),
        _ => bail!("{name} is {protocol:?}; use grpc or http/protobuf"),
    }
}

type Pem = Vec<u8>;

fn over_http(authority: Option<Pem>, identity: Option<(Pem, Pem)>) -> anyhow::Result<SpanExporter> {
    if let Some((name, url)) = setting("ENDPOINT") {
        let is_http = reqwest::Url::parse(&url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
        ensure!(is_http, "{name} is {url:?}; give a URL such as http://collector:4318");
    }
    let timeout = setting("TIMEOUT").and_then(|(_, millis)| millis.parse().ok()).map(Duration::from_millis);
    let mut client =
        reqwest::Client::builder().timeout(timeout.unwrap_or(opentelemetry_otlp::OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT));
    if let Some(authority) = authority {
        client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&authority)?);
    }
    if let Some((certificate, key)) = identity {
        client = client.identity(reqwest::Identity::from_pem(&[certificate, key].join(&b'\n'))?);
    }
    let builder = SpanExporter::builder().with_http().with_protocol(Protocol::HttpBinary);
    Ok(builder.with_http_client(client.build()?).build()?)
}

fn over_grpc(authority: Option<Pem>, identity: Option<(Pem, Pem)>) -> anyhow::Result<SpanExporter> {
    let builder = SpanExporter::builder().with_tonic();
    let is_insecure = setting("INSECURE").is_some_and(|(_, value)| value.eq_ignore_ascii_case("true"));
    let is_secure = |url: &str| url.starts_with("https://") || !(url.contains("://") || is_insecure);
    if !setting("ENDPOINT").is_some_and(|(_, url)| is_secure(&url)) {
        return Ok(builder.build()?);
    }
    let mut tls = match authority {
        Some(authority) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    if let Some((certificate, key)) = identity {
        tls = tls.identity(Identity::from_pem(certificate, key));
    }
    Ok(builder.with_tls_config(tls).build()?)
}

/// Later entries win, so the variables override the defaults.
fn resource(service: &'static str) -> Resource {
    let (host, process) = (host_name(), std::process::id());
    let defaults = [
        KeyValue::new("service.name", service),
        KeyValue::new("service.version", BUILD),
        KeyValue::new("service.instance.id", format!("{host}-{process}")),
        KeyValue::new("host.name", host),
        KeyValue::new("process.pid", i64::from(process)),
    ];
    Resource::builder_empty()
        .with_attributes(defaults)
        .with_detectors(&[Box::new(TelemetryResourceDetector), Box::new(EnvResourceDetector::new())])
        .with_attributes(variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)))
        .build()
}

/// The batching thread calls it. Its connections have their own runtime, apart from those that carry tokens.
#[derive(Debug)]
struct Exporter {
    otlp: SpanExporter,
    runtime: Runtime,
}

impl trace::SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.runtime.block_on(self.otlp.export(batch));
        match (&outcome, IS_FAILING.swap(outcome.is_err(), Relaxed)) {
            (Err(error), false) => tracing::warn!("spans are dropped until the OTLP receiver takes them: {error}"),
            (Ok(()), true) => tracing::info!("the OTLP receiver takes spans again"),
            _ => {}
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}
