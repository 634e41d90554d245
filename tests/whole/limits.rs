//! Input at a limit passes, and input past it is refused with the limit, while the job goes on.
//! docs/limits.md lists them.

use std::fs::File;
use std::process::{Command, Stdio};
use std::thread;

use sateen_client::{Error, Init};
use sateen_model::{ParameterId, ParameterRef, Part, Request};
use sateen_protocol::{Frame, Intent};
use sateen_wire::{Link, MAX_MESSAGE_BYTES, ServerStub, block_on};
use tokio::task::JoinSet;

use crate::data::parameters::scalars;
use crate::data::protocol::addresses;
use crate::harness::{GATED, Outcome, Running, SATEEN, SGD, Site, assert_contains};

const ONE_SHARD: &str = "servers.shards = 1";

#[track_caller]
fn assert_invalid<T>(outcome: Result<T, Error>, message: &str) {
    match outcome.map(drop) {
        Err(Error::Invalid(why)) => assert_contains(why, message),
        other => panic!("{other:?} is no refusal"),
    }
}

/// Runs `scenario` on a connection of its own to the job's server.
fn with_server(job: &Running<'_>, scenario: impl AsyncFnOnce(ServerStub)) {
    let (address, credentials) = (addresses(job).remove(0), job.dir().credentials().unwrap());
    block_on(async { scenario(ServerStub::connect(&address, &credentials).await.unwrap()).await })
        .unwrap();
}

#[test]
fn rows_tensors_and_calls_have_a_largest_size() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    let table = |dim| trainer.table("wide", dim, "default", Init::Zeros);
    assert_invalid(table(65_537), "`wide`: dim must be from 1 to 65536, not 65537");
    let wide = table(65_536).unwrap();

    let dense = |shape: &[usize]| trainer.dense("deep", shape, &[0.0], "default");
    for shape in [&[1; 17][..], &[(1 << 32) + 1]] {
        assert_invalid(
            dense(shape),
            "`deep`: needs 1 to 4294967296 values in at most 16 dimensions",
        );
    }
    dense(&[1; 16]).unwrap();

    // Zeros that are never read take no memory.
    let ids = vec![0; (1 << 28) + 1];
    assert_invalid(wide.pull(&ids), "`wide`: one call can take at most 268435456 ids");
    assert_invalid(wide.push(&ids, &[]), "`wide`: one call can take at most 268435456 ids");
    assert_invalid(wide.pull(&ids[..1 << 28]), "at most 4294967296 values");
    assert_invalid(wide.prefetch(&ids[..65_537]), "at most 4294967296 values, not 4295032832");

    // More than a message can hold.
    let ids = Vec::from_iter(0..40);
    wide.push(&ids, &vec![1.0; 40 << 16]).unwrap();
    trainer.step().unwrap();
    assert!(wide.pull(&ids).unwrap() == vec![-1.0; 40 << 16]);
}

#[test]
fn a_long_name_is_refused_before_it_is_sent() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    let table = |name: &str, optimizer: &str| trainer.table(name, 1, optimizer, Init::Zeros);
    let piece = |name: &str| trainer.pieces(name, 1, 1, 1)?.next().transpose();
    for name in [257, MAX_MESSAGE_BYTES].map(|bytes| "n".repeat(bytes)) {
        assert_invalid(table(&name, "default"), "a parameter's name takes 1 to 256 bytes");
        assert_invalid(table("t", &name), "`t`: an optimizer's name takes at most 256 bytes");
        assert_invalid(piece(&name), "pieces need a name of 1 to 256 bytes");
        assert_invalid(trainer.report(&[(&name, 1.0)]), "names of 1 to 256 bytes");
    }
    let name = "n".repeat(256);
    table(&name, "default").unwrap();
    trainer.report(&[(&name, 1.0)]).unwrap();
    assert!(piece(&name).unwrap().is_some());
}

#[test]
fn a_job_has_4096_parameters_4096_sets_of_pieces_and_1024_metrics() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, ONE_SHARD]);
    let trainer = job.trainer(0);
    let table = |number: u32| trainer.table(&format!("t{number}"), 1, "default", Init::Zeros);
    let piece = |number: u32| trainer.pieces(&format!("p{number}"), 0, 1, 1)?.next().transpose();
    (0..4096).for_each(|number| table(number).and(piece(number)).map(drop).unwrap());
    assert_invalid(table(4096), "`t4096`: a job can have at most 4096 parameters");
    assert_invalid(piece(4096), "`p4096`: a job can have 4096 sets of pieces");
    table(0).and(piece(0)).unwrap();

    let names = Vec::from_iter((0..1025).map(|number| format!("m{number}")));
    let metrics = Vec::from_iter(names.iter().map(|name| (&name[..], 1.0)));
    trainer.report(&metrics[..1024]).unwrap();
    assert_invalid(trainer.report(&metrics[1024..]), "a job can have 1024 metrics");
}

#[test]
fn the_limit_on_parameters_holds_although_no_server_has_them_all() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    let trainer = job.trainer(0);
    let dense = |number: u32| trainer.dense(&format!("d{number}"), &[1], &[0.0], "default");
    (0..4096).for_each(|number| drop(dense(number).unwrap()));
    assert_invalid(dense(4096), "`d4096`: a job can have at most 4096 parameters");
    site.sateen("scale job servers=1").succeeds();
    assert_eq!(dense(4095).unwrap().pull().unwrap(), [0.0]);
}

#[test]
fn a_server_bounds_a_part_and_an_answer() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, ONE_SHARD]);
    scalars(&job.trainer(0));
    job.trainer(0).table("wide", 1024, "default", Init::Zeros).unwrap();
    with_server(&job, async |server| {
        let pull = async |parts: usize, keys: u64, name: &str| {
            let (keys, mut frame) = (Vec::from_iter(0..keys), Frame::default());
            let parameter = ParameterRef { id: ParameterId::of(name), generation: 0 };
            let parts = vec![Part { keys: &keys, ..Part::default() }; parts];
            frame.add((parameter, Default::default()), Intent::Pull { step: 0 }, parts);
            let pulled = server.send(&frame, |mut answered, _| answered.outcomes.remove(0));
            pulled.await.unwrap().map(|bytes| bytes.len() / size_of::<f32>())
        };
        assert_eq!(pull(1, 65_536, "scalars").await.unwrap(), 65_536);
        assert_contains(pull(1, 65_537, "scalars").await.unwrap_err(), "at most 65536 values");
        assert_eq!(pull(1024, 1, "wide").await.unwrap(), 1 << 20);
        assert_contains(pull(1025, 1, "wide").await.unwrap_err(), "can ask for 1048576 values");
    });
}

#[test]
fn a_connection_has_256_calls_outstanding_and_another_is_served_meanwhile() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    with_server(&job, async |server| {
        let mut calls = JoinSet::new();
        for server in vec![server; 257] {
            calls.spawn_local(async move { server.ask(&Request::AwaitStep(1)).await });
        }
        let first = calls.join_next().await.unwrap().unwrap();
        assert_contains(first.unwrap_err(), "a connection can have at most 256 calls");
        thread::scope(|scope| _ = scope.spawn(|| trainer.step().unwrap()));
        assert_eq!(calls.join_all().await.into_iter().flatten().count(), 256);
    });
}

#[test]
fn a_message_has_256_values_of_64_kib() {
    let site = Site::new();
    let app = site.app(&format!("groups.a.{GATED}"));
    let mut events = app.connect("a/0").events().unwrap();
    let send = |name: usize, values: usize, bytes: usize| {
        let values = String::from_iter((0..values).map(|key| format!(" {key:03}=")));
        let (name, last) = ("n".repeat(name), "v".repeat(bytes));
        site.spawn(&format!("send job a --timeout 10m --message {name}{values}{last}"))
    };
    let room = 65_536 - 256 * 3;
    for sender in [send(257, 1, 0), send(1, 257, 0), send(1, 256, room + 1)] {
        Outcome::of(sender).exits(2, "1 to 256 bytes, and up to 256 values of 64 KiB in all");
    }
    let sender = send(256, 256, room);
    let message = crate::client::messages::next_message(&mut events);
    assert_eq!(message.values()["255"].len(), room);
    message.acknowledge().unwrap();
    Outcome::of(sender).succeeds();
}

#[test]
fn a_plugin_or_a_groups_file_that_is_too_large_is_refused_unread() {
    let site = Site::new();
    let sparse = |name, bytes| File::create(site.path(name)).unwrap().set_len(bytes).unwrap();
    sparse("large.wasm", (128 << 20) + 1);
    site.sateen("plugin inspect large.wasm")
        .exits(2, "large.wasm: a plugin can have at most 128 MiB");
    sparse("large.wasm", 128 << 20);
    site.sateen("plugin inspect large.wasm").exits(2, "it is not a WebAssembly file");

    sparse("data", (16 << 30) + 1);
    site.prepare_app("groups.a = { command = ['true'], files = ['data'] }");
    site.sateen("run job.toml").exits(2, "data: the limits are 16 GiB and 500000 entries");
}

#[test]
fn a_server_with_more_threads_than_its_open_files_allow_names_the_setting() {
    let site = Site::new();
    site.prepare_app(&format!(
        "{SGD}\nservers.threads = 200\ngroups.workers = {{ {GATED}, trainer = true }}"
    ));
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -n 512 && exec \"$0\" run job.toml", SATEEN]);
    command.current_dir(site.path("")).env("SATEEN_HOME", site.home().path());
    let run = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    Outcome::of(run).exits(1, "the limit is 512; lower `servers.threads`");
}
