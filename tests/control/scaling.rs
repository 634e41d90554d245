//! Scaling and restarting servers: what moves, what is refused, and what is rolled back.

use std::collections::BTreeSet;

use sateen_client::Init;
use serde_json::json;

use crate::data::parameters::scalars;
use crate::data::protocol::shard_map;
use crate::harness::process::Paused;
use crate::harness::{Outcome, PATIENT, REPLICATED, Running, SGD, Site, assert_contains, until};

/// With room for three servers of one CPU.
const SMALL_NODE: &str = "cluster.nodes = [{ name = 'a', cpus = 3 }]\nservers.cpus = 1";

/// Takes one step, and returns a check that its values are still there.
fn with_values(job: &Running<'_>) -> impl Fn() {
    let (trainer, ids) = (job.trainer(0), Vec::from_iter(0..1000));
    let table = scalars(&trainer);
    table.push(&ids, &[-1.0; 1000]).and(trainer.step()).unwrap();
    move || assert_eq!(table.pull(&ids).unwrap(), [1.0; 1000])
}

#[test]
fn only_the_shards_that_must_move_do_and_the_command_shows_how_far_it_is() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, PATIENT]);
    let (check, before) = (with_values(&job), shard_map(&job));
    let paused = Paused::new(job.pid("servers/1"));
    let mut scale = site.spawn("scale job servers=4");
    let progress = std::io::BufRead::lines(std::io::BufReader::new(scale.stderr.take().unwrap()));
    assert!(progress.map(Result::unwrap).any(|line| line.starts_with("scaling out: copied ") && line.ends_with(" of 32 shards")));
    drop(paused);
    Outcome::of(scale).succeeds();

    let after = shard_map(&job);
    let moved =
        Vec::from_iter(after.sharding().shards().filter(|&it| before.owner(it) != after.owner(it)));
    let takers = BTreeSet::from_iter(moved.iter().map(|&shard| after.owner(shard)));
    assert!(takers.iter().all(|server| !before.addresses().contains_key(server)));
    assert_eq!((moved.len(), job.shards("owned")), (32, vec![16; 4]));
    check();

    site.sateen("scale job servers=1").succeeds();
    assert_eq!(job.shards("owned"), [64]);
    check();
    assert_eq!(job.events("scale-finished").len(), 2);
    job.complete();
}

#[test]
fn a_size_that_cannot_work_is_refused() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, REPLICATED, "servers.shards = 4"]);
    site.sateen("scale job servers=0").exits(2, "cannot do without them");
    site.sateen("scale job servers=1").exits(2, "each shard has 2 copies");
    site.sateen("scale job servers=5").exits(2, "at most 4 instances");
    site.sateen("scale job workers=0").exits(2, "a job needs a trainer");
    site.sateen("restart job servers/2").exits(2, "they go from 0 to 1");
    assert_eq!(job.column("servers", "restarts"), json!([0, 0]));
}

#[test]
fn a_server_that_never_comes_rolls_the_scaling_back() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, SMALL_NODE]);
    let check = with_values(&job);
    let told =
        site.sateen("scale job servers=4 --timeout 2s").exits(1, "from 2 to 4 was rolled back");
    assert_contains(told, "was not ready in time");
    assert_eq!((job.shards("owned"), job.events("scale-rolled-back").len()), (vec![32; 2], 1));
    check();
}

#[test]
fn shards_that_do_not_fit_the_remaining_servers_roll_the_scaling_back() {
    let site = Site::new();
    let memory = "servers.memory = '1GiB'\nservers.reserved_memory = '984MiB'";
    let job = site.start(2, 1, &[SGD, memory, "training.mode = 'async'"]);
    let trainer = job.trainer(0);
    let (table, ids) =
        (trainer.table("big", 256, "default", Init::Zeros).unwrap(), Vec::from_iter(0..48_000));
    ids.chunks(1000).for_each(|ids| table.push(ids, &[-1.0; 256_000]).unwrap());
    trainer.step().unwrap();
    job.once("the servers' reports", |it| {
        let servers = it["groups"]["servers"]["instances"].as_array().unwrap().iter();
        servers.map(|it| it["shards"]["used_bytes"].as_u64().unwrap()).sum::<u64>() > 48_000 * 1024
    });
    let before = shard_map(&job);
    site.sateen("scale job servers=1").exits(1, "servers/0 has too little `servers.memory`");
    // Nothing was copied, which would have taken the room for pushes.
    assert_eq!(shard_map(&job), before);
    assert_eq!(job.shards("owned").len(), 2);
    assert!(table.pull(&ids).unwrap().iter().all(|&value| value == 1.0));
}

#[test]
fn a_restart_without_replicas_loses_nothing_with_or_without_room_for_a_spare() {
    for (servers, room) in [(1, ""), (3, SMALL_NODE)] {
        let site = Site::new();
        let job = site.start(servers, 1, &[SGD, PATIENT, room]);
        let check = with_values(&job);
        site.sateen("restart job servers").succeeds();
        assert_contains(
            site.sateen("restart job servers/0 workers").succeeds(),
            "servers/0, workers/0",
        );
        assert_eq!(job.column("servers", "restarts"), json!([2, 1, 1][..servers as usize]));
        assert_eq!(job.trainer(0).current_step().unwrap(), 1);
        check();
    }
}

#[test]
fn a_server_that_comes_after_a_swap_runs_the_new_optimizer() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let (trainer, ids) = (job.trainer(0), Vec::from_iter(0..100));
    let table = scalars(&trainer);
    site.sateen("swap job default sgd --param lr=10").succeeds();
    site.sateen("scale job servers=3").succeeds();
    table.push(&ids, &[-1.0; 100]).and(trainer.step()).unwrap();
    assert_eq!(table.pull(&ids).unwrap(), [10.0; 100]);
}

#[test]
fn autoscale_adds_servers_before_a_table_outgrows_them() {
    let site = Site::new();
    let settings = "servers.memory = '1GiB'\nservers.reserved_memory = '992MiB'\ntraining.mode = 'async'
        handlers.grow = { plugin = 'autoscale', params = { memory = 0.5, max = 3, cooldown = '1s', every = '100ms' } }";
    let job = site.start(1, 1, &[SGD, settings]);
    let trainer = job.trainer(0);
    let (table, ids) =
        (trainer.table("big", 256, "default", Init::Zeros).unwrap(), Vec::from_iter(0..60_000));
    for ids in ids.chunks(2000) {
        table.push(ids, &vec![-1.0; 512_000]).and(trainer.step()).unwrap();
        until("room for more", || {
            let status = job.status();
            let servers = status["groups"]["servers"]["instances"].as_array().unwrap();
            let has_room =
                servers.iter().all(|it| it["shards"]["used_bytes"].as_u64() < Some(20 << 20));
            status["activity"] == "ready" && (has_room || servers.len() == 3)
        });
    }
    assert!(table.pull(&ids).unwrap().iter().all(|&value| value == 1.0));
    job.logged("master", "the servers cannot grow beyond 3");
}
