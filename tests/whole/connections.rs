//! What a job's ports do with callers that are wrong.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use sateen_credentials::Token;
use sateen_wire::{GREETING, MAX_MESSAGE_BYTES, ServerStub, block_on};

use crate::data::parameters::scalars;
use crate::data::protocol::{addresses, shard_map};
use crate::harness::{IDLE, PATIENCE, Running, SGD, Site, assert_contains};

/// Sends `bytes`, and waits for the other side to end the connection.
#[track_caller]
fn assert_hangs_up(address: &str, bytes: &[u8]) {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    // It may hang up before it has read all.
    let _ = stream.write_all(bytes);
    if let Err(error) = stream.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
}

/// A Cap'n Proto frame that claims one segment of `words` words.
fn frame(words: usize, body: &[u8]) -> Vec<u8> {
    [&0u32.to_le_bytes(), &(words as u32).to_le_bytes(), body].concat()
}

#[test]
fn a_wrong_token_random_bytes_or_an_oversized_message_ends_that_connection_alone() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    let table = scalars(&trainer);
    table.push(&[1], &[1.0]).unwrap();

    let (token, stranger) = (job.dir().token().unwrap(), Token::generate().unwrap());
    let with = |token: &Token, rest: &[u8]| [&GREETING[..], token.bytes(), rest].concat();
    let mut random = fastrand::Rng::with_seed(1);
    let mut noise = |len: usize| (0..len).map(|_| random.u8(..)).collect::<Vec<_>>();
    let (server, master) = (&addresses(&job).remove(0), job.dir().master_address());
    for address in [server, &master.unwrap()] {
        assert_hangs_up(address, &with(&stranger, &[]));
        assert_hangs_up(address, b"GET / HTTP/1.1\r\n\r\n");
        assert_hangs_up(address, &with(&token, &frame(MAX_MESSAGE_BYTES / 8 + 1, &[])));
        assert_hangs_up(address, &with(&token, &frame(u32::MAX as usize, &[])));
        for _ in 0..50 {
            assert_hangs_up(address, &noise(4096));
            assert_hangs_up(address, &with(&token, &noise(4096)));
            assert_hangs_up(address, &with(&token, &frame(32, &noise(256))));
        }
    }
    let refused = block_on(ServerStub::connect(
        server,
        &sateen_credentials::Credentials { token: stranger.clone(), certificates: None },
    ))
    .unwrap()
    .err()
    .unwrap();
    assert_contains(refused, "the token is not this job's");

    let _silent = TcpStream::connect(server).unwrap();
    trainer.step().unwrap();
    assert_eq!(scalars(&job.reader()).pull(&[1]).unwrap(), [-1.0]);
    job.complete();
    let log = site.sateen("logs job servers").succeeds();
    assert_contains(&log, "refused a connection");
    assert!(!log.contains("panicked"), "{log}");
}

#[test]
fn listeners_are_on_loopback_and_only_the_owner_can_read_the_token() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    let (map, master) = (shard_map(&job), job.dir().master_address().unwrap());
    assert!(map.addresses().values().chain([&master]).all(|it| it.starts_with("127.0.0.1:")));
    let file = job.dir().token_file();
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    let shown = site.sateen("logs job").succeeds() + &job.status().to_string();
    assert!(!shown.contains(&fs::read_to_string(file).unwrap()));
}

#[test]
fn a_master_of_another_version_is_named_as_the_cause() {
    let site = Site::new();
    let app = site.app(&format!("[groups.idle]\n{IDLE}"));
    app.when_in("idle/0", "running");
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let (file, address) = (app.dir().address_file(), other.local_addr().unwrap().to_string());
    thread::spawn(move || {
        for mut caller in other.incoming().flatten() {
            let greeted = caller.read_exact(&mut [0; GREETING.len() + Token::BYTES]);
            // This is how every version refuses a greeting.
            let _ = greeted.and_then(|()| caller.write_all(&[2]));
        }
    });
    let (own, master) = (fs::read(&file).unwrap(), Pid::from_raw(app.master_pid() as i32).unwrap());
    // A master that runs would put its own address back.
    kill_process(master, Signal::STOP).unwrap();
    fs::write(&file, address).unwrap();
    let outcomes = ["status job", "log-level job debug", "stop job"].map(|it| site.sateen(it));
    fs::write(&file, own).unwrap();
    kill_process(master, Signal::CONT).unwrap();
    for outcome in outcomes {
        let said = outcome.exits(2, "use the version that started the job");
        assert!(!said.contains("--force"), "{said}");
    }
}

/// The shared memory of a connection for bulk, as its caller can reach it.
fn share_memory(job: &Running<'_>) -> (TcpStream, File) {
    let mut caller = TcpStream::connect(&addresses(job)[0]).unwrap();
    let (mut greeting, token) = (*GREETING, job.dir().credentials().unwrap().token);
    greeting[6] = 1;
    caller.write_all(&[&greeting[..], token.bytes()].concat()).unwrap();
    let mut offer = [0u64; 3];
    caller.read_exact(&mut [0]).and(caller.read_exact(bytemuck::bytes_of_mut(&mut offer))).unwrap();
    let path = format!("/proc/{}/fd/{}", offer[0], offer[1]);
    let memory = File::options().read(true).write(true).open(path).unwrap();
    caller.write_all(&[1]).unwrap();
    (caller, memory)
}

#[test]
fn a_caller_that_rewrites_its_shared_memory_ends_its_own_connection_and_cannot_shrink_it() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    let (table, mut random) = (scalars(&trainer), fastrand::Rng::with_seed(1));
    // The positions in the first page are nonsense, or else only what lies between them is.
    for position in [None, Some(4096u64)] {
        let (mut caller, memory) = share_memory(&job);
        assert_eq!(memory.set_len(0).unwrap_err().kind(), ErrorKind::PermissionDenied);
        let mut bytes = vec![0; memory.metadata().unwrap().len() as usize];
        random.fill(&mut bytes[position.map_or(0, |_| 4096)..]);
        position.inspect(|it| bytes[640..648].copy_from_slice(&it.to_le_bytes()));
        memory.write_all_at(&bytes, 0).unwrap();
        let _ = caller.write_all(&[0]).and(caller.read_to_end(&mut Vec::new()).map(drop));
    }
    assert_eq!(table.rows().unwrap(), 0);
    table.push(&[1], &[1.0]).and(trainer.step()).unwrap();
    assert_eq!(table.pull(&[1]).unwrap(), [-1.0]);
    assert_eq!(job.column("servers", "restarts"), serde_json::json!([0]));
}
