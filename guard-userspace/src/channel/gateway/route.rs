//! Which API a request speaks, as its address shows.

use axum::http::Method;
use url::Url;

use super::api::{Api, Chat, Gemini, Messages, Responses};

/// Endpoints whose replies hold no call.
const WITHOUT_TOOLS: &str =
    "audio cachedcontents conversations embeddings files images moderations uploads vector_stores";
/// The same for Google's methods, which follow a colon.
const METHODS_WITHOUT_TOOLS: &str = "batchembedcontents computetokens embedcontent";
/// The step after each of these is a name that someone chose.
const BEFORE_A_NAME: [&str; 5] =
    ["deployments", "endpoints", "locations", "projects", "publishers"];

pub enum Route {
    /// With whether the address itself asks for a stream.
    Model(&'static dyn Api, bool),
    /// Fetches a reply that the provider has kept under this id.
    Stored(String),
    WithoutTools,
    Unknown,
}

impl Route {
    pub fn of(method: &Method, url: &Url) -> Self {
        let written = Vec::from_iter(url.path().split('/').filter(|step| !step.is_empty()));
        let path = written.join("/").to_ascii_lowercase();
        let steps = Vec::from_iter(path.split('/'));
        let is_among = |step: &str, list: &str| list.split(' ').any(|it| it == step);
        let is_sse = url.query_pairs().any(|(key, value)| key.ends_with("alt") && value == "sse");
        match (method, &steps[..]) {
            (_, [.., "threads", _, "messages"]) => Self::Unknown,
            (&Method::POST, [.., "chat", "completions"]) => Self::Model(&Chat, false),
            (&Method::POST, [.., "responses"] | [.., "responses", "compact" | "input_tokens"]) => {
                Self::Model(&Responses, false)
            }
            (&Method::POST, [.., "messages"] | [.., "messages", "count_tokens"]) => {
                Self::Model(&Messages, false)
            }
            (&Method::GET, [.., "responses", _]) => Self::Stored(written[steps.len() - 1].into()),
            // Bedrock names the model by an id or an ARN, with escapes.
            (
                &Method::POST,
                [.., "model", model, verb @ ("invoke" | "invoke-with-response-stream")],
            ) => match *model {
                _ if model.contains("embed") => Self::WithoutTools,
                _ if model.contains("openai.") => Self::Model(&Chat, *verb != "invoke"),
                _ if model.contains("anthropic.") || model.starts_with("arn") => {
                    Self::Model(&Messages, *verb != "invoke")
                }
                _ => Self::Unknown,
            },
            (&Method::POST, [.., "model", _, "count-tokens"]) => Self::WithoutTools,
            (&Method::POST, [before @ .., "models" | "tunedmodels" | "endpoints", last])
                if last.contains(':') =>
            {
                match last.rsplit(':').next().unwrap_or_default() {
                    "generatecontent" | "counttokens" => Self::Model(&Gemini, false),
                    "streamgeneratecontent" => Self::Model(&Gemini, is_sse),
                    "rawpredict" | "streamrawpredict"
                        if before.ends_with(&["publishers", "anthropic"]) =>
                    {
                        Self::Model(&Messages, false)
                    }
                    "predict" if last.contains("embed") => Self::WithoutTools,
                    verb if is_among(verb, METHODS_WITHOUT_TOOLS) => Self::WithoutTools,
                    _ => Self::Unknown,
                }
            }
            // The upstream may decode an escape into one of the paths above.
            _ if path.contains('%') && method != Method::GET => Self::Unknown,
            (&Method::POST, [.., "completions" | "embeddings" | "moderations"])
            | (&Method::GET, [.., "models"] | [.., "responses", _, "input_items"])
            | (&Method::HEAD | &Method::DELETE, _) => Self::WithoutTools,
            _ => match resource(&steps) {
                "models" | "inference-profiles" if method == Method::GET => Self::WithoutTools,
                name if is_among(name, WITHOUT_TOOLS) && !path.contains(':') => Self::WithoutTools,
                _ => Self::Unknown,
            },
        }
    }
}

/// The step that names the endpoint: the first after the API's version that is no part of an account's address.
fn resource<'a>(steps: &[&'a str]) -> &'a str {
    let is_version =
        |step: &&str| step.strip_prefix('v').is_some_and(|it| it.starts_with(char::is_numeric));
    let start = steps.iter().position(is_version).or(steps.iter().position(|it| *it == "openai"));
    let mut rest = &steps[start.map_or(0, |at| at + 1)..];
    loop {
        match rest {
            [kind, _, after @ ..] if BEFORE_A_NAME.contains(kind) => rest = after,
            ["openai", after @ ..] => rest = after,
            _ => return rest.first().copied().unwrap_or_default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(request: &str) -> &'static str {
        let (method, path) = request.split_once(' ').unwrap();
        match Route::of(&method.parse().unwrap(), &format!("http://host{path}").parse().unwrap()) {
            Route::Model(_, true) => "stream",
            Route::Model(..) => "model",
            Route::Stored(id) if id == "resp_Ab" => "stored",
            Route::WithoutTools => "passes",
            Route::Stored(_) | Route::Unknown => "unknown",
        }
    }

    #[test]
    fn no_name_that_a_user_chose_lets_a_request_pass_unjudged() {
        for name in WITHOUT_TOOLS.split(' ').chain(["models"]) {
            let vertex = format!("/v1/projects/{name}/locations/{name}");
            for (request, expected) in [
                (format!("POST {vertex}/publishers/google/models/g:generateContent"), "model"),
                (
                    format!("POST {vertex}/publishers/anthropic/models/c@1:streamRawPredict"),
                    "model",
                ),
                (format!("POST {vertex}/endpoints/openapi/chat/completions"), "model"),
                (format!("POST {vertex}/publishers/other/models/m:rawPredict"), "unknown"),
                (format!("POST {vertex}/reasoningEngines/{name}:query"), "unknown"),
                (format!("GET {vertex}/batchPredictionJobs/1"), "unknown"),
                (format!("POST /model/{name}.large/converse"), "unknown"),
                (format!("POST /v1/threads/{name}/runs"), "unknown"),
                (format!("POST /{name}/v1/batches"), "unknown"),
            ] {
                assert_eq!(route(&request), expected, "{request}");
            }
        }
    }

    #[test]
    fn each_providers_endpoints_are_known() {
        for (request, expected) in [
            ("POST /v1beta/models/gemini:streamGenerateContent?alt=sse", "stream"),
            ("POST /v1beta/models/gemini:embedContent", "passes"),
            ("POST /upload/v1beta/files", "passes"),
            ("POST /model/us.anthropic.claude-v1%3A0/invoke", "model"),
            ("POST /model/arn%3Aaws%3Abedrock%2Fp/invoke-with-response-stream", "stream"),
            ("POST /model/amazon.nova-pro/invoke", "unknown"),
            ("POST /openai/v1/chat/completions", "model"),
            ("POST /openai/deployments/d/images/generations", "passes"),
            ("POST /v1/audio/speech", "passes"),
            ("GET /v1/models/team%2Fm", "passes"),
            ("GET /v1/responses/resp_Ab", "stored"),
            ("POST /v1/images/..%2Fresponses", "unknown"),
        ] {
            assert_eq!(route(request), expected, "{request}");
        }
    }
}
