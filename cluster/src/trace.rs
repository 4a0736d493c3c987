//! The spans of a request's trace. They cost nothing unless this process exports them and the trace is sampled.

use std::{
    borrow::Cow,
    collections::HashMap,
    sync::OnceLock,
    time::{Instant, SystemTime},
};

use opentelemetry::{
    Context, StringValue, Value,
    propagation::TextMapPropagator,
    trace::{self, Span as _, SpanBuilder, Status, TraceContextExt, Tracer},
};
pub use opentelemetry::{KeyValue, trace::SpanKind};
use opentelemetry_sdk::{
    propagation::TraceContextPropagator,
    trace::{self as sdk, SdkTracer},
};

const TRACEPARENT: &str = "traceparent";

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Turns tracing on for this process.
pub fn install(tracer: SdkTracer) {
    TRACER.get_or_init(|| tracer);
}

pub fn is_on() -> bool {
    TRACER.get().is_some()
}

/// A place in a trace from which spans hang. The default is none, and its spans record nothing.
#[derive(Clone, Debug, Default)]
pub struct Parent(Option<Context>);

impl Parent {
    /// Where a client's W3C headers say. Without valid ones, its span begins a trace.
    pub fn of_client<'a>(header: impl Fn(&str) -> Option<&'a str>) -> Self {
        let given = |name: &str| Some((name.to_owned(), header(name)?.to_owned()));
        let headers: HashMap<_, _> = [TRACEPARENT, "tracestate"].into_iter().filter_map(given).collect();
        Self(Some(TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)))
    }

    /// From what [`Span::traceparent`] gave in another role.
    pub fn of_peer(traceparent: &str) -> Self {
        if traceparent.is_empty() || !is_on() {
            return Self::default();
        }
        Self::of_client(|name| (name == TRACEPARENT).then_some(traceparent))
    }

    pub fn trace_id(&self) -> Option<String> {
        let span = self.0.as_ref()?.span();
        span.span_context().is_valid().then(|| span.span_context().trace_id().to_string())
    }

    pub fn span(&self, name: &'static str, kind: SpanKind, began: Instant) -> Span {
        let start = |(tracer, parent): (&SdkTracer, &Context)| {
            let builder = SpanBuilder::from_name(name).with_kind(kind).with_start_time(wall_time(began));
            tracer.build_with_context(builder, parent)
        };
        Span(TRACER.get().zip(self.0.as_ref()).map(start).filter(sdk::Span::is_recording).map(Box::new))
    }
}

/// It ends when it is dropped.
#[derive(Debug, Default)]
pub struct Span(Option<Box<sdk::Span>>);

impl Span {
    /// `attributes` is called only if the span records.
    pub fn describe<I: IntoIterator<Item = KeyValue>>(&mut self, attributes: impl FnOnce() -> I) {
        if let Some(span) = &mut self.0 {
            span.set_attributes(attributes());
        }
    }

    pub fn rename(&mut self, name: impl Into<Cow<'static, str>>) {
        if let Some(span) = &mut self.0 {
            span.update_name(name);
        }
    }

    pub fn fail(&mut self, cause: &str) {
        if let Some(span) = &mut self.0 {
            span.set_status(Status::error(cause.to_owned()));
        }
    }

    pub fn end_at(self, ended: Instant) {
        if let Some(mut span) = self.0 {
            span.end_with_timestamp(wall_time(ended));
        }
    }

    pub fn as_parent(&self) -> Parent {
        Parent(self.context().map(|context| Context::new().with_remote_span_context(context.clone())))
    }

    /// Empty unless the span records.
    pub fn traceparent(&self) -> String {
        let written =
            |span: &trace::SpanContext| format!("00-{}-{}-{:02x}", span.trace_id(), span.span_id(), span.trace_flags());
        self.context().map(written).unwrap_or_default()
    }

    fn context(&self) -> Option<&trace::SpanContext> {
        self.0.as_ref().map(|span| span.span_context())
    }
}

/// An attribute that is a count.
pub fn count(name: &'static str, count: impl TryInto<i64>) -> KeyValue {
    KeyValue::new(name, count.try_into().unwrap_or(i64::MAX))
}

/// An attribute that is a list of names.
pub fn names(name: &'static str, names: impl IntoIterator<Item = impl Into<StringValue>>) -> KeyValue {
    KeyValue::new(name, Value::Array(names.into_iter().map(Into::into).collect::<Vec<_>>().into()))
}

fn wall_time(instant: Instant) -> SystemTime {
    SystemTime::now() - instant.elapsed()
}
