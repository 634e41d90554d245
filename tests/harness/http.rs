//! `sateen ui`, and requests that say exactly what a test wants.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Child;

use serde_json::Value;

use super::{PATIENCE, Site};

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    /// In lower case.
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

/// `line` is a method and a path. `Host` is added unless `headers` have it.
pub(crate) fn request(address: &str, line: &str, headers: &[&str], body: &str) -> Reply {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut head = format!("{line} HTTP/1.1\r\nContent-Length: {}\r\n", body.len());
    if !headers.iter().any(|it| it.starts_with("Host:")) {
        head += &format!("Host: {address}\r\n");
    }
    head.extend(headers.iter().map(|it| format!("{it}\r\n")));
    stream.write_all(format!("{head}\r\n{body}").as_bytes()).unwrap();

    let mut stream = BufReader::new(stream);
    let lines = (&mut stream).lines().map(|line| line.unwrap().to_lowercase());
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
    let length = head.lines().find_map(|it| it.strip_prefix("content-length:")).unwrap();
    let mut body = String::new();
    stream.take(length.trim().parse().unwrap()).read_to_string(&mut body).unwrap();
    Reply { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head, body }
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
