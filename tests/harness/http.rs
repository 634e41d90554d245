//! `sateen ui`, and requests that say exactly what a test wants.

use std::io::{BufRead, BufReader};
use std::process::Child;

use serde_json::Value;
use ureq::Agent;
use ureq::http::Request;

use super::{PATIENCE, Site};

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) head: String,
    pub(crate) body: String,
}

impl Reply {
    #[track_caller]
    pub(crate) fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }
}

/// `line` is a method and a path, and each of `headers` is a name and a value.
pub(crate) fn request(address: &str, line: &str, headers: &[&str], body: &str) -> Reply {
    let config = Agent::config_builder().http_status_as_error(false).proxy(None);
    let (method, path) = line.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(format!("http://{address}{path}"));
    let headers = headers.iter().map(|it| it.split_once(": ").unwrap());
    let request = headers.fold(request, |all, (name, value)| all.header(name, value));
    let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
    let (head, mut body) = agent.run(request.body(body).unwrap()).unwrap().into_parts();
    let (status, body) = (head.status.as_u16(), body.read_to_string().unwrap());
    Reply { status, head: format!("{:?}", head.headers), body }
}

/// It is killed when this is dropped.
pub(crate) struct Ui {
    pub(crate) process: Child,
    pub(crate) url: String,
    pub(crate) address: String,
    pub(crate) token: String,
}

impl Site {
    pub(crate) fn ui(&self, arguments: &str) -> Ui {
        let mut process = self.spawn(&format!("ui {arguments}"));
        let url = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let (address, token) = url.strip_prefix("http://").unwrap().split_once("/?token=").unwrap();
        Ui { process, address: address.into(), token: token.into(), url }
    }
}

impl Ui {
    /// With the token.
    pub(crate) fn send(&self, line: &str, headers: &[&str], body: &str) -> Reply {
        let bearer = format!("Authorization: Bearer {}", self.token);
        request(&self.address, line, &[&[&*bearer], headers].concat(), body)
    }

    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        self.send(&format!("GET {path}"), &[], "").json(200)
    }

    pub(crate) fn post(&self, path: &str, body: Value) -> Reply {
        self.send(&format!("POST {path}"), &[], &body.to_string())
    }

    #[track_caller]
    pub(crate) fn metrics(&self) -> String {
        let reply = self.send("GET /metrics", &[], "");
        assert_eq!(reply.status, 200, "{reply:?}");
        reply.body
    }
}

impl Drop for Ui {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
