//! Access control: the token, and where a request comes from.
//!
//! No cookie is used, so a browser never adds the token by itself. The checks of a request's host
//! and origin hold even against a page that has learned the token.

use std::net::IpAddr;

use constant_time_eq::constant_time_eq;
use hyper::StatusCode;
use hyper::http::request::Parts;
use hyper::http::uri::Authority;

use crate::answer::{Refused, Result};

pub(crate) struct Access {
    pub(crate) token: String,
    /// Whether the dashboard listens on loopback.
    pub(crate) is_local: bool,
}

pub(crate) fn query(request: &Parts, key: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(request.uri.query()?.as_bytes());
    pairs.find(|(own, _)| own == key).map(|(_, value)| value.into())
}

fn header<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    request.headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

impl Access {
    pub(crate) fn check(&self, request: &Parts) -> Result<()> {
        let bearer = header(request, "authorization").and_then(|it| it.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let given =
            bearer.map(|(_, token)| token.trim().into()).or_else(|| query(request, "token"));
        if !given.is_some_and(|it| constant_time_eq(it.as_bytes(), self.token.as_bytes())) {
            let why = "give the token that `sateen ui` printed, as `Authorization: Bearer TOKEN` or `?token=TOKEN`";
            return Err(Refused(StatusCode::UNAUTHORIZED, why.into()));
        }
        let forbidden = |why: &str| Err(Refused(StatusCode::FORBIDDEN, why.into()));
        let host = header(request, "host");
        // DNS rebinding: a page can resolve its own name to this machine, and so be same-origin.
        if self.is_local && host.is_some_and(|host| !is_loopback(host)) {
            return forbidden(
                "on loopback, the host must be called `localhost`, or by its address",
            );
        }
        let is_own = |origin: &str| origin.split_once("://").is_some_and(|it| Some(it.1) == host);
        match (header(request, "origin"), header(request, "sec-fetch-site")) {
            (origin, None | Some("same-origin" | "none")) if origin.is_none_or(is_own) => Ok(()),
            _ => forbidden("requests by other web pages are refused"),
        }
    }
}

fn is_loopback(host: &str) -> bool {
    host.parse().is_ok_and(|it: Authority| {
        let address = it.host().trim_matches(['[', ']']).parse();
        it.host().eq_ignore_ascii_case("localhost")
            || address.is_ok_and(|it: IpAddr| it.is_loopback())
    })
}
