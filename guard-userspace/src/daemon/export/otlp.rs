//! Sends stories to an OpenTelemetry collector as logs, and sessions as traces.
//!
//! The SDK's own queues do not tell what they drop, so its exporters are driven from outlets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use guard_engine::spans::SessionSpan;
use guard_engine::story::Story;
use opentelemetry::logs::{Logger, LoggerProvider};
use opentelemetry_http::{HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{WithExportConfig, WithHttpConfig};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use opentelemetry_sdk::logs::{LogBatch, LogExporter, SdkLoggerProvider};
use opentelemetry_sdk::trace::SpanExporter;
use prost::Message;
use tokio::runtime::Runtime;

use super::outlet::{BACKLOG, Outlet};
use crate::channel::http::upstream_client;
use crate::report::telemetry;

pub const TRACES: &str = "otlp_traces";
const SPAN_BACKLOG: usize = 8192;
const STORIES_AT_ONCE: usize = 16;
const SPANS_AT_ONCE: usize = 512;
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Collector {
    pub address: String,
    pub stories: Outlet<Story>,
    pub spans: Outlet<SessionSpan>,
}

impl Collector {
    pub fn new(address: &str) -> Result<Self> {
        let endpoint = |signal| format!("{}/v1/{signal}", address.trim_end_matches('/'));
        let (resource, scope) = (telemetry::resource(), telemetry::scope());

        let (client, runtime) = (CollectorClient::new(address)?, ThreadRuntime::default());
        let builder = opentelemetry_otlp::LogExporter::builder().with_http();
        let mut logs =
            builder.with_endpoint(endpoint("logs")).with_http_client(client.clone()).build()?;
        logs.set_resource(&resource);
        let logger = SdkLoggerProvider::builder().build().logger("turnguard");
        let stories = Outlet::in_batches(
            "otlp_logs",
            [BACKLOG, STORIES_AT_ONCE],
            move |stories: Vec<Story>| {
                let records = Vec::from_iter(
                    stories.iter().map(|it| telemetry::log(it, logger.create_log_record())),
                );
                let batch = Vec::from_iter(records.iter().map(|it| (it, &scope)));
                runtime.block_on(logs.export(LogBatch::new(&batch)))??;
                Ok(client.take_rejected())
            },
        )?;

        let (client, runtime) = (CollectorClient::new(address)?, ThreadRuntime::default());
        let builder = opentelemetry_otlp::SpanExporter::builder().with_http();
        let mut traces =
            builder.with_endpoint(endpoint("traces")).with_http_client(client.clone()).build()?;
        traces.set_resource(&resource);
        let spans = Outlet::in_batches(
            TRACES,
            [SPAN_BACKLOG, SPANS_AT_ONCE],
            move |spans: Vec<SessionSpan>| {
                runtime
                    .block_on(traces.export(spans.into_iter().map(telemetry::span).collect()))??;
                Ok(client.take_rejected())
            },
        )?;
        Ok(Self { address: address.to_owned(), stories, spans })
    }
}

/// Made on its outlet's thread, since a runtime must not be dropped inside the daemon's.
#[derive(Default)]
struct ThreadRuntime(std::cell::OnceCell<std::io::Result<Runtime>>);

impl ThreadRuntime {
    fn block_on<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let runtime = self
            .0
            .get_or_init(|| tokio::runtime::Builder::new_current_thread().enable_all().build());
        Ok(runtime.as_ref().map_err(|it| anyhow::anyhow!("{it}"))?.block_on(work))
    }
}

#[derive(Clone, Debug)]
struct CollectorClient {
    client: reqwest::Client,
    rejected: Arc<AtomicU64>,
}

impl CollectorClient {
    fn new(address: &str) -> Result<Self> {
        Ok(Self { client: upstream_client(&address.parse()?, None)?, rejected: Arc::default() })
    }

    fn take_rejected(&self) -> u64 {
        self.rejected.swap(0, Ordering::Relaxed)
    }
}

#[async_trait::async_trait]
impl HttpClient for CollectorClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let mut request = reqwest::Request::try_from(request)?;
        *request.timeout_mut() = Some(PATIENCE);
        let mut answer = self.client.execute(request).await?;
        // An answer is a few bytes, and an endless one must not fill the memory.
        let mut response = Response::new(answer.chunk().await?.unwrap_or_default());
        (*response.status_mut(), *response.headers_mut()) =
            (answer.status(), answer.headers().clone());
        // The answer for logs has the same fields.
        let partial = ExportTraceServiceResponse::decode(&**response.body())
            .ok()
            .and_then(|it| it.partial_success);
        let rejected =
            partial.filter(|_| answer.status().is_success()).map_or(0, |it| it.rejected_spans);
        self.rejected.store(rejected.try_into().unwrap_or(0), Ordering::Relaxed);
        Ok(response)
    }
}
