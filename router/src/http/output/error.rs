//! OpenAI's error shape.

use axum::{
    Extension, Json,
    http::{
        StatusCode,
        header::{RETRY_AFTER, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use crate::error::{ApiError, ErrorKind};

const RETRY_AFTER_SECONDS: &str = "1";

fn status(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::Invalid | ErrorKind::ContextExceeded => StatusCode::BAD_REQUEST,
        ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorKind::UnknownModel | ErrorKind::UnknownRoute => StatusCode::NOT_FOUND,
        ErrorKind::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
        ErrorKind::Stalled => StatusCode::REQUEST_TIMEOUT,
        ErrorKind::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorKind::Overloaded => StatusCode::TOO_MANY_REQUESTS,
        ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
    }
}

pub fn body(ApiError { kind, message, param }: &ApiError) -> Value {
    let family = match kind {
        ErrorKind::Overloaded => "rate_limit_error",
        ErrorKind::Internal | ErrorKind::Unavailable | ErrorKind::DeadlineExceeded => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": message, "type": family, "param": param, "code": kind.code()}})
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let is_temporary = matches!(self.kind, ErrorKind::Overloaded | ErrorKind::Unavailable);
        let retry = is_temporary.then_some([(RETRY_AFTER, RETRY_AFTER_SECONDS)]);
        let challenge = (self.kind == ErrorKind::Unauthenticated).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        (status(self.kind), retry, challenge, Extension(self.kind), Json(body(&self))).into_response()
    }
}
