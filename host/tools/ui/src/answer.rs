//! Responses, with the headers that keep other pages from using them.

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::{Response, StatusCode};
use sateen_model::Error;
use serde::Serialize;
use serde_json::json;

pub(crate) type Answer = Response<Full<Bytes>>;
pub(crate) type Result<T = Answer> = std::result::Result<T, Refused>;

const JSON: &str = "application/json";
/// The page loads nothing from elsewhere, runs no inline script, and is shown in no frame.
const POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(crate) fn content(kind: &'static str, body: impl Into<Bytes>) -> Answer {
    let mut answer = Response::new(Full::new(body.into()));
    let headers = [
        ("content-type", kind),
        ("content-security-policy", POLICY),
        ("cross-origin-resource-policy", "same-origin"),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "same-origin"),
        ("cache-control", "no-store"),
    ];
    for (name, value) in headers {
        answer.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    answer
}

pub(crate) fn json(value: &impl Serialize) -> Result {
    Ok(content(JSON, serde_json::to_string(value).map_err(Error::failed)? + "\n"))
}

#[derive(Debug)]
pub(crate) struct Refused(pub(crate) StatusCode, pub(crate) String);

impl From<Error> for Refused {
    fn from(error: Error) -> Self {
        match error {
            Error::BadInput(why) => Self(StatusCode::BAD_REQUEST, why),
            Error::Failed(why) => Self(StatusCode::CONFLICT, why),
        }
    }
}

impl From<Refused> for Answer {
    fn from(Refused(status, why): Refused) -> Self {
        let mut answer = content(JSON, format!("{}\n", json!({"error": why})));
        *answer.status_mut() = status;
        if status == StatusCode::UNAUTHORIZED {
            answer
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        answer
    }
}
