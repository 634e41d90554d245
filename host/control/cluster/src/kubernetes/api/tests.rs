use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use super::*;

/// Makes `call` to a server that hangs up on so many requests, and answers the next.
fn after_breaks<T>(breaks: u32, call: impl AsyncFn(Api) -> Result<T>) -> Result<T> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
    thread::spawn(move || {
        for (stream, number) in listener.incoming().flatten().zip(0..=breaks) {
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            if number == breaks {
                (&stream).write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\n7").unwrap();
            }
        }
    });
    sateen_wire::block_on(async { call(Api::new(config, "own".into())?).await }).unwrap()
}

#[test]
fn a_call_outlasts_a_broken_connection_unless_it_creates() {
    let get = async |api: Api| api.get(Kind::POD, "one").await;
    assert_eq!(after_breaks(ATTEMPTS - 1, get).unwrap(), Some(json!(7)));
    assert!(after_breaks(ATTEMPTS, get).unwrap_err().message.starts_with("cannot reach"));
    after_breaks(1, async |api| api.delete(Kind::POD, "one", None).await).unwrap();
    after_breaks(1, async |api| api.create(Kind::POD, &json!({})).await).unwrap_err();
}
