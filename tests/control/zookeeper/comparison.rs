//! The same random operations on the embedded store and on ZooKeeper.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use fastrand::Rng;
use sateen_coord::Client;
use sateen_job_folder::JobDir;
use sateen_model::LaunchId;
use sateen_model::store::{Aspect, Creation, Op, StoreError};
use sateen_wire::{Way, block_on};

use crate::control::store::idle;
use crate::harness::{Backend, Site};

const SEEDS: u64 = 8;
const TURNS: usize = 500;

/// Two sessions with one store. Revisions and sessions are each store's own, so it compares them
/// by how they relate.
struct Side {
    dir: JobDir,
    clients: [Rc<Client>; 2],
    /// The first turn that each was seen in.
    revisions: BTreeMap<u64, usize>,
    sessions: BTreeMap<u64, usize>,
}

fn connect(dir: &JobDir) -> Rc<Client> {
    let config = dir.stored_job().unwrap().job.coordination;
    sateen_coord::connect(&Way::Folder(dir.clone()), &config, LaunchId::default()).unwrap()
}

impl Side {
    fn new(dir: JobDir) -> Self {
        let (revisions, sessions) = Default::default();
        Self { clients: [connect(&dir), connect(&dir)], dir, revisions, sessions }
    }

    /// Returns the answer, in words.
    async fn play(&mut self, turn: usize, root: &str, mut random: Rng) -> String {
        let which = random.usize(..2);
        let client = self.clients[which].clone();
        match random.u8(..100) {
            0..2 => {
                client.close("closed").await;
                self.clients[which] = connect(&self.dir);
                "closed".into()
            }
            2..35 => {
                let aspect = if random.bool() { Aspect::Data } else { Aspect::Children };
                let found =
                    client.read(&path(root, &mut random), aspect, None).await.unwrap().value;
                let Some(found) = found else { return "missing".into() };
                let (stat, first_seen) =
                    (found.stat, |all: &mut BTreeMap<_, _>, it| *all.entry(it).or_insert(turn));
                let revisions = [stat.created, stat.modified, stat.children_changed];
                let order = revisions.map(|it| self.revisions.range(..it).count());
                let revisions = revisions.map(|it| first_seen(&mut self.revisions, it));
                let session = stat.session.map(|it| first_seen(&mut self.sessions, it));
                format!(
                    "found {:?}",
                    (found.data, found.children, stat.version, order, revisions, session)
                )
            }
            _ => {
                let count = [1, 1, 1, 2, 3][random.usize(..5)];
                match client
                    .commit(&Vec::from_iter((0..count).map(|_| op(root, &mut random))))
                    .await
                {
                    Ok(created) => format!("committed {created:?}"),
                    Err(StoreError::Conflict(place, conflict)) => {
                        format!("{conflict:?} at {place}")
                    }
                    Err(error) => panic!("{error}"),
                }
            }
        }
    }
}

/// Few enough that operations meet, and some that sequential entries will take.
fn path(root: &str, random: &mut Rng) -> String {
    let names = ["a", "a", "b", "b", "a0000000001", "a0000000002"];
    (0..[1, 1, 2, 2, 3][random.usize(..5)])
        .fold(root.into(), |path, _| format!("{path}/{}", names[random.usize(..6)]))
}

fn op(root: &str, random: &mut Rng) -> Op {
    use Creation::*;
    let (path, data) = (path(root, random), vec![random.u8(..); random.usize(..3)]);
    let version = random.bool().then(|| random.u32(..3));
    match random.u8(..10) {
        0..4 => {
            let all =
                [Persistent, Persistent, Persistent, Ephemeral, Sequential, EphemeralSequential];
            Op::create(path, data, all[random.usize(..6)])
        }
        4..6 => Op::set(path, data, version),
        6..9 => Op::delete(path, version),
        _ => Op::check(path, version),
    }
}

#[test]
#[ignore = "needs ZooKeeper"]
fn random_operations_get_the_same_answers_from_both_stores() {
    let sites = [Site::new(), Site::new()];
    let dirs = [(&sites[0], Backend::Embedded), (&sites[1], Backend::ZooKeeper)]
        .map(|(site, backend)| idle(site, backend, "").dir());
    let mut kinds = BTreeSet::new();
    let compare = async {
        let [mut embedded, mut zookeeper] = dirs.map(Side::new);
        for seed in 0..SEEDS {
            let (root, mut random) = (format!("/{seed}"), Rng::with_seed(seed));
            for side in [&embedded, &zookeeper] {
                side.clients[0]
                    .commit(&[Op::create(&root, "", Creation::Persistent)])
                    .await
                    .unwrap();
            }
            for turn in 0..TURNS {
                let draws = random.fork();
                let answer = embedded.play(turn, &root, draws.clone()).await;
                assert_eq!(
                    answer,
                    zookeeper.play(turn, &root, draws).await,
                    "seed {seed}, turn {turn}"
                );
                kinds.insert(answer.split(' ').next().unwrap().to_owned());
            }
        }
    };
    block_on(compare).unwrap();
    let all = "EphemeralParent Exists HasChildren Missing Version closed committed found missing";
    assert_eq!(Vec::from_iter(kinds).join(" "), all);
}
