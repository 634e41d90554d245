//! Repeated, late and lost messages, which the tests send by hand or cause on the way.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::{fs, thread};

use sateen_model::{
    Epoch, Init, ParameterId, ParameterRef, Part, Progress, PushId, Refusal, Request, ShardId,
    ShardMap, Stamp, Trainer,
};
use sateen_protocol::{Frame, Intent, pack};
use sateen_wire::{CallError, Link, MasterStub, ServerStub, block_on};

use crate::data::parameters::{scalars, watched_scalars};
use crate::harness::{Running, SGD, Site, assert_contains, until};

/// A trainer without the client, and so without its care.
struct Bare {
    trainer: Trainer,
    map: ShardMap,
    servers: Vec<ServerStub>,
    /// The lowest id that each server owns.
    ids: Vec<u64>,
}

/// The servers'.
pub(crate) fn addresses(job: &Running<'_>) -> Vec<String> {
    shard_map(job).addresses().values().cloned().collect()
}

pub(crate) fn shard_map(job: &Running<'_>) -> ShardMap {
    block_on(async {
        MasterStub::connect(&job.dir()).await?.shard_map(&Default::default(), Epoch(0)).await
    })
    .unwrap()
    .unwrap()
}

impl Bare {
    async fn join(job: &Running<'_>, instance: u32) -> Self {
        let master = MasterStub::connect(&job.dir()).await.unwrap();
        let welcome = master.join(Some(("workers", instance))).await.unwrap();
        let (map, mut servers) = (welcome.map.unwrap(), Vec::new());
        for address in map.addresses().values() {
            servers.push(
                ServerStub::connect(address, &job.dir().credentials().unwrap()).await.unwrap(),
            );
        }
        let id_on = |server| (0..).find(|&id| map.owner(map.sharding().of_row(id)) == server);
        let ids = map.addresses().keys().filter_map(|&server| id_on(server)).collect();
        Self { trainer: welcome.trainer.unwrap(), map, servers, ids }
    }

    /// A place in `servers`.
    fn owner(&self, shard: ShardId) -> usize {
        self.map.addresses().keys().position(|&it| it == self.map.owner(shard)).unwrap()
    }

    async fn ask(&self, request: Request) -> Result<u64, CallError> {
        Ok(self.servers[self.owner(self.map.sharding().roster())].ask(&request).await?.step())
    }

    fn part<'a>(&'a self, server: usize, values: &'a [f32]) -> Part<'a> {
        let keys = &self.ids[server..=server];
        Part { shard: self.map.sharding().of_row(keys[0]), index: 0, keys, values }
    }

    fn frame<'a>(&self, sequence: u64, parts: &[Part<'a>]) -> Frame<'a> {
        let parameter = ParameterRef { id: ParameterId::of("scalars"), generation: 0 };
        let stamp = Stamp { id: PushId { trainer: self.trainer, sequence }, settled: 0, step: 0 };
        let (intent, mut frame) = (Intent::Push(stamp, Default::default()), Frame::default());
        frame.add((parameter, Default::default()), intent, parts.iter().copied());
        frame
    }

    async fn send(
        &self,
        server: usize,
        sequence: u64,
        parts: &[Part<'_>],
    ) -> Result<(), CallError> {
        let frame = self.frame(sequence, parts);
        let outcome = self.servers[server].send(&frame, |mut it, _| it.outcomes.remove(0)).await?;
        Ok(outcome.map(drop)?)
    }

    async fn push(&self, server: usize, sequence: u64, gradient: f32) -> Result<(), CallError> {
        self.send(server, sequence, &[self.part(server, &[gradient])]).await
    }

    /// Ends the first step.
    async fn end(&self) -> Result<u64, CallError> {
        let progress = Progress { pushed: vec![ParameterId::of("scalars")], ..Progress::at(1) };
        self.ask(Request::End(self.trainer, progress)).await
    }

    /// Returns once the roster has the `end`, whose own answer waits for the other trainers.
    async fn only_send_end(&self) {
        tokio::select! {
            biased;
            answer = self.end() => panic!("the step closed early: {answer:?}"),
            step = self.ask(Request::AwaitStep(0)) => assert_eq!(step.unwrap(), 0),
        }
    }
}

fn refusal<T>(outcome: Result<T, CallError>) -> Refusal {
    match outcome.map(drop) {
        Err(CallError::Refused(refusal)) => refusal,
        other => panic!("{other:?} is no refusal"),
    }
}

#[test]
fn a_repeated_push_or_end_counts_once_in_a_sync_step() {
    let site = Site::new();
    let job = site.start(1, 2, &[SGD]);
    let table = watched_scalars(&job);
    let scenario = async {
        let (first, second) = (Bare::join(&job, 0).await, Bare::join(&job, 1).await);
        for _ in 0..2 {
            first.push(0, 0, 2.0).await.unwrap();
            first.push(0, 0, 2.0).await.unwrap();
            first.only_send_end().await;
        }
        second.push(0, 0, 6.0).await.unwrap();
        second.end().await.unwrap();
        first.push(0, 0, 2.0).await.unwrap();
        first.end().await.unwrap();
    };
    block_on(scenario).unwrap();
    assert_eq!((table.pull(&[0]).unwrap(), &job.status()["step"]), (vec![-4.0], &1.into()));
}

#[test]
fn async_pushes_that_come_again_and_out_of_order_count_once() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, r#"training.mode = "async""#]);
    let table = watched_scalars(&job);
    let scenario = async {
        let trainer = Bare::join(&job, 0).await;
        for sequence in [2, 0, 2, 1, 0, 1] {
            trainer.push(0, sequence, 10f32.powi(sequence as i32)).await.unwrap();
        }
    };
    block_on(scenario).unwrap();
    assert_eq!(table.pull(&[0]).unwrap(), [-111.0]);
}

#[test]
fn the_step_of_a_trainer_that_dies_counts_on_every_server_or_on_none() {
    for (has_ended, expected) in [(true, -4.0), (false, -6.0)] {
        let site = Site::new();
        let job = site.start(2, 2, &[SGD]);
        let survivor = job.trainer(1);
        let table = scalars(&survivor);
        let half_a_step = async {
            let doomed = Bare::join(&job, 0).await;
            doomed.push(0, 0, 2.0).await.and(doomed.push(1, 0, 2.0).await).unwrap();
            if has_ended {
                doomed.only_send_end().await;
            }
            doomed.ids
        };
        let ids = block_on(half_a_step).unwrap();
        job.exit(0, 0);
        table.push(&ids, &[6.0; 2]).unwrap();
        survivor.step().unwrap();
        assert_eq!(table.pull(&ids).unwrap(), [expected; 2]);
    }
}

#[test]
fn a_new_incarnation_shuts_out_the_old_one_and_its_open_step() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    let old = job.trainer(0);
    let old_table = scalars(&old);
    old_table.push(&[1], &[1.0]).unwrap();
    old.step().unwrap();
    old_table.push(&[1], &[100.0]).unwrap();

    let new = job.trainer(0);
    assert_eq!(new.current_step().unwrap(), 1);
    assert_contains(old.step().unwrap_err(), "has connected again");
    let table = scalars(&new);
    table.push(&[1], &[10.0]).unwrap();
    new.step().unwrap();
    assert_eq!(table.pull(&[1]).unwrap(), [-11.0]);
}

#[test]
fn stale_maps_foreign_shards_and_superseded_masters_are_refused() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    watched_scalars(&job);
    let scenario = async {
        let bare = Bare::join(&job, 0).await;
        assert_eq!(refusal(bare.send(0, 0, &[bare.part(1, &[1.0])]).await), Refusal::StaleMap);
        let (other, step) =
            (&bare.servers[1 - bare.owner(bare.map.sharding().roster())], Request::AwaitStep(0));
        assert_eq!(refusal(other.ask(&step).await), Refusal::StaleMap);
        other.report(Epoch(7), None).await.unwrap();
        assert_contains(refusal(other.report(Epoch(6), None).await), "superseded");
        assert_contains(refusal(other.freeze(Epoch(6), 0, &[], None).await), "superseded");
    };
    block_on(scenario).unwrap();
}

#[test]
fn a_server_checks_a_message_itself_and_stores_none_of_a_bad_one() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, r#"training.mode = "async""#]);
    let table = watched_scalars(&job);
    let scenario = async {
        let bare = Bare::join(&job, 0).await;
        let good = bare.part(0, &[1.0]);
        for (bad, message) in [
            (bare.part(0, &[f32::NAN]), "`scalars`: the values hold NaN"),
            (bare.part(0, &[1.0, 1.0]), "`scalars`: expected 1 values, got 2"),
            (Part { keys: &[0, 0], ..bare.part(0, &[1.0, 1.0]) }, "holds a key twice"),
            (Part { keys: &[1], ..good }, "does not belong to shard"),
        ] {
            let parts = [good, Part { index: 1, ..bad }];
            assert_contains(refusal(bare.send(0, 0, &parts).await), message);
        }
    };
    block_on(scenario).unwrap();
    assert_eq!(table.rows().unwrap(), 0);
}

#[test]
fn a_frame_that_cannot_be_decoded_ends_its_connection_alone_and_stores_nothing() {
    let site = Site::new();
    let job = site.start(1, 2, &[SGD, r#"training.mode = "async""#]);
    let (table, other) = (watched_scalars(&job), job.trainer(1));
    let scenario = async {
        for (cut_head, more_bulk) in [(1, 0), (0, -4), (0, 8)] {
            let bare = Bare::join(&job, 0).await;
            let frame = bare.frame(0, &[bare.part(0, &[1.0])]);
            let (head, mut bulk) = (pack(&frame.head).unwrap(), [0u64; 8]);
            frame.write_bulk(&mut bytemuck::cast_slice_mut(&mut bulk)[..frame.bulk_len()]);
            let len = frame.bulk_len().strict_add_signed(more_bulk);
            let write = |to: &mut [u8]| to.copy_from_slice(&bytemuck::cast_slice(&bulk)[..len]);
            let sent =
                bare.servers[0].send_bytes(&head[..head.len() - cut_head], (len, write), |_, _| ());
            assert!(matches!(sent.await, Err(CallError::Lost(_))));
            assert!(matches!(bare.push(0, 0, 1.0).await, Err(CallError::Lost(_))));
        }
    };
    block_on(scenario).unwrap();
    assert_eq!(table.rows().unwrap(), 0);
    scalars(&other).push(&[0], &[1.0]).unwrap();
    other.step().unwrap();
    assert_eq!(table.pull(&[0]).unwrap(), [-1.0]);
}

#[test]
fn an_end_that_comes_with_a_frame_counts_only_if_all_of_the_frame_does() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let table = watched_scalars(&job);
    let scenario = async {
        let bare = Bare::join(&job, 0).await;
        for (gradient, steps) in [(f32::NAN, 0), (2.0, 1)] {
            let values = [gradient];
            let mut frame = bare.frame(0, &[bare.part(0, &values)]);
            let pushed = vec![ParameterId::of("scalars")];
            frame.head.end = Some((bare.trainer, Progress { pushed, ..Progress::at(1) }));
            bare.servers[0].send(&frame, |_, _| ()).await.unwrap();
            // A revision is told once no step is half applied.
            bare.ask(Request::Revision).await.unwrap();
            assert_eq!(bare.ask(Request::AwaitStep(0)).await.unwrap(), steps);
        }
    };
    block_on(scenario).unwrap();
    assert_eq!(table.pull(&[0]).unwrap(), [-2.0]);
}

/// Forwards connections to `target`, and returns its own address. Each direction of a connection
/// gets a filter from `new_filter`, which may change the bytes, and returns false to cut it.
fn proxy<F: FnMut(&mut [u8]) -> bool + Send + 'static>(
    target: String,
    mut new_filter: impl FnMut() -> F + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let forward = |mut from: TcpStream, mut to: TcpStream, mut filter: F| {
        let mut buffer = [0; 1 << 16];
        to.set_nodelay(true).unwrap();
        while let Ok(read @ 1..) = from.read(&mut buffer)
            && filter(&mut buffer[..read])
            && to.write_all(&buffer[..read]).is_ok()
        {}
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    };
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&target) else { return };
            for (from, to) in [(&near, &far), (&far, &near)] {
                let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                let filter = new_filter();
                thread::spawn(move || forward(from, to, filter));
            }
        }
    });
    address
}

/// The master restores its address a few times in each of these.
const KEEP_DETOUR: &str = "coordination.session_timeout = '1h'";
/// A proxy would see nothing of what goes through shared memory.
const TCP: &str = "servers.transport = 'tcp'";

/// From now on, clients reach each server through the address that `detour` gives for it.
fn reroute(job: &Running<'_>, mut detour: impl FnMut(String) -> String) {
    let with_detour = |address: &String| (address.clone(), detour(address.clone()));
    let detours: Vec<_> = shard_map(job).addresses().values().map(with_detour).collect();
    let master = proxy(job.dir().master_address().unwrap(), move || {
        let detours = detours.clone();
        move |bytes: &mut [u8]| {
            for (real, other) in &detours {
                if let Some(at) = bytes.windows(real.len()).position(|it| it == real.as_bytes()) {
                    bytes[at..][..real.len()].copy_from_slice(other.as_bytes());
                }
            }
            true
        }
    });
    fs::write(job.dir().address_file(), master).unwrap();
}

/// Connections to the servers break at random. Returns the number of breaks.
fn make_network_lossy(job: &Running<'_>) -> Arc<AtomicUsize> {
    let cuts = Arc::new(AtomicUsize::new(0));
    reroute(job, |address| {
        let (cuts, mut seeds) = (cuts.clone(), fastrand::Rng::with_seed(1));
        proxy(address, move || {
            let (cuts, mut random) = (cuts.clone(), seeds.fork());
            move |_: &mut [u8]| {
                let cut = random.u8(..30) == 0;
                cuts.fetch_add(cut.into(), SeqCst);
                !cut
            }
        })
    });
    cuts
}

#[test]
fn a_hundred_tables_are_asked_for_before_the_first_answer() {
    const ID: u64 = 0x1234_5678_9abc_def0;
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, KEEP_DETOUR, TCP]);
    let asked = Arc::new(AtomicUsize::new(0));
    reroute(&job, |address| {
        let (asked, mut is_answer) = (asked.clone(), true);
        proxy(address, move || {
            is_answer = !is_answer;
            let (asked, mut sent) = (asked.clone(), Vec::new());
            move |bytes: &mut [u8]| {
                if is_answer {
                    until("all pulls", || [0, 100].contains(&asked.load(SeqCst)));
                } else {
                    sent.extend_from_slice(bytes);
                    let pulls = sent.windows(8).filter(|it| *it == ID.to_le_bytes()).count();
                    asked.store(pulls, SeqCst);
                }
                true
            }
        })
    });
    let trainer = job.trainer(0);
    let open = |number| trainer.table(&format!("t{number}"), 1, "default", Init::Zeros).unwrap();
    let tables: Vec<_> = (0..100).map(open).collect();
    let pulls: Vec<_> = tables.iter().map(|table| table.prefetch(&[ID]).unwrap()).collect();
    pulls.into_iter().for_each(|mut pull| assert_eq!(pull.wait().unwrap(), [0.0]));
    assert_eq!(asked.load(SeqCst), 100);
}

#[test]
fn broken_connections_lose_no_update_and_repeat_none() {
    for (mode, expected) in [("sync", 100.0), ("async", 200.0)] {
        let site = Site::new();
        let job = site.start(2, 2, &[SGD, KEEP_DETOUR, TCP, &format!("training.mode = {mode:?}")]);
        let (table, ids) = (watched_scalars(&job), Vec::from_iter(0..50));
        let cuts = make_network_lossy(&job);
        job.train(|trainer| {
            let table = scalars(trainer);
            for _ in 0..100 {
                table.push(&ids, &[-1.0; 50]).unwrap();
                trainer.step().unwrap();
            }
        });
        assert!(cuts.load(SeqCst) > 10);
        assert_eq!(table.pull(&ids).unwrap(), [expected; 50]);
    }
}
